//! Shard threads, mailboxes and sockets. Nothing here knows what a frame means.
