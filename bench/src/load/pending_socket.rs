//! A socket that is being opened. Connecting blocks, so it runs on a thread of its own.

use std::sync::mpsc::{self, Receiver, TryRecvError};

use anyhow::Result;
use penstock_client::Error;

use super::MS;
use super::socket::Socket;
use super::worker::StepContext;

pub(super) struct PendingSocket {
    thread: Receiver<Result<Box<Socket>>>,
    outcome: Option<Result<Box<Socket>>>,
}

pub(super) enum ConnectStatus {
    Waiting,
    Opened(Box<Socket>),
    Failed,
}

impl PendingSocket {
    /// Starts connecting. Returns `None` if the broker has no known address.
    pub fn start(node: i32, context: &mut StepContext) -> Option<Self> {
        let address = context.routes.addresses.get(&node)?.clone();
        let dialer = context.shared.dialer.clone();
        let (opened, thread) = mpsc::channel();
        // A thread that cannot start drops its sender, which counts as a failure.
        let _ = std::thread::Builder::new()
            .spawn(move || drop(opened.send(Socket::open(&address, &dialer).map(Box::new))));
        context.wake_by(context.now + MS);
        Some(Self { thread, outcome: None })
    }

    pub fn has_ended(&mut self, context: &mut StepContext) -> bool {
        if self.outcome.is_none() {
            match self.thread.try_recv() {
                Ok(outcome) => self.outcome = Some(outcome),
                Err(TryRecvError::Empty) => context.wake_by(context.now + MS),
                Err(gone) => self.outcome = Some(Err(gone.into())),
            }
        }
        self.outcome.is_some()
    }

    /// Checks on the attempt. Failed authentication or a rejected certificate is an error, since a
    /// retry would fail too.
    pub fn poll(&mut self, context: &mut StepContext) -> Result<ConnectStatus> {
        self.has_ended(context);
        match self.outcome.take() {
            None => Ok(ConnectStatus::Waiting),
            Some(Ok(socket)) => Ok(ConnectStatus::Opened(socket)),
            Some(Err(error)) if matches!(error.downcast_ref(), Some(Error::Denied { .. })) => {
                Err(error)
            }
            Some(Err(_)) => Ok(ConnectStatus::Failed),
        }
    }
}
