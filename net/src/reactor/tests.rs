use std::io::{Read, Write};
use std::net::TcpListener;

use bytes::Bytes;

use super::*;

type NewDriver = fn() -> Driver;

/// Makes each function a test on a ring and a test on epoll.
macro_rules! on_each_driver {
    ($($name:ident,)*) => {$(
        mod $name {
            #[test]
            fn on_a_ring() {
                super::$name(|| crate::Driver::ring(None).unwrap());
            }

            #[test]
            fn on_epoll() {
                super::$name(|| crate::Driver::epoll().unwrap());
            }
        }
    )*};
}

on_each_driver! {
    frames_of_any_size_arrive_whole_however_the_bytes_are_split,
    a_length_alone_reserves_no_memory,
    frames_larger_than_the_budget_finish_one_at_a_time,
    a_stalled_frame_gives_way_to_a_connection_that_needs_the_memory,
    memory_and_file_ranges_leave_in_order_and_a_short_file_closes_the_connection,
    a_range_leaves_from_its_copy_in_memory_and_what_a_full_socket_leaves_comes_from_the_file,
    a_connection_takes_its_unread_and_unsent_bytes_to_another_reactor,
    unread_responses_past_the_budget_cost_the_slowest_reader_its_connection,
    a_full_mailbox_loses_nothing_and_every_letter_wakes_its_reader,
}

struct Rig {
    reactor: Reactor<std::fs::File>,
    listener: TcpListener,
    frames: Vec<(ConnectionId, Bytes)>,
    closed: Vec<(ConnectionId, CloseCause)>,
}

impl Rig {
    fn new(driver: NewDriver, memory_bytes: usize) -> Self {
        let limits = Limits { pinned_files: 8, ..Limits::alone(100 << 20, memory_bytes) };
        let reactor = Reactor::new(Doorbell::new().unwrap(), limits, driver()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { reactor, listener, frames: Vec::new(), closed: Vec::new() }
    }

    fn client(&mut self, id: u64) -> TcpStream {
        let client = TcpStream::connect(self.listener.local_addr().unwrap()).unwrap();
        self.reactor.adopt(
            ConnectionId(id),
            self.listener.accept().unwrap().0,
            ConnectionOptions::default(),
        );
        client
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !done(self) {
            assert!(Instant::now() < deadline, "the reactor is stuck");
            self.reactor.wait(Duration::from_millis(10));
            while let Some(frame) = self.reactor.next_frame(|_| ReadInterest::Idle) {
                self.frames.push(frame);
            }
            self.reactor.sweep(|_| false);
            self.reactor.flush();
            while let Some(Event::Closed(id, cause)) = self.reactor.next_event() {
                self.closed.push((id, cause));
            }
        }
    }
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

fn frames_of_any_size_arrive_whole_however_the_bytes_are_split(driver: NewDriver) {
    let mut rng = fastrand::Rng::with_seed(1);
    let sizes = [0, 1, 100, 4092, 4093, 33_000, 131_068, 131_072, 1 << 20, 5 << 20];
    let bodies: Vec<_> = (0..200).map(|n| vec![n; sizes[rng.usize(..sizes.len())]]).collect();
    let stream: Vec<u8> = bodies.iter().flat_map(|body| framed(body)).collect();
    let mut rig = Rig::new(driver, usize::MAX / 2);
    let mut client = rig.client(1);
    std::thread::spawn(move || {
        let mut rest = &stream[..];
        while !rest.is_empty() {
            let most = 1 << rng.u32(1..21);
            let piece = rest.split_off(..rng.usize(1..most).min(rest.len())).unwrap();
            client.write_all(piece).unwrap();
        }
    });
    rig.run_until(|rig| !rig.closed.is_empty());
    assert!(rig.frames.iter().map(|frame| &frame.1).eq(&bodies));
    rig.frames.clear();
    assert_eq!(rig.reactor.pool.lent_bytes(), 0);
}

fn a_length_alone_reserves_no_memory(driver: NewDriver) {
    let mut rig = Rig::new(driver, usize::MAX / 2);
    let mut client = rig.client(1);
    client.write_all(&[&(99u32 << 20).to_be_bytes()[..], b"a start"].concat()).unwrap();
    rig.run_until(|rig| rig.reactor.pool.lent_bytes() > 0);
    assert_eq!(rig.reactor.pool.lent_bytes(), crate::buffers::SMALLEST);
}

fn frames_larger_than_the_budget_finish_one_at_a_time(driver: NewDriver) {
    let mut rig = Rig::new(driver, 256 << 10);
    let clients: Vec<_> = (0..4).map(|id| rig.client(id)).collect();
    for mut client in clients {
        std::thread::spawn(move || client.write_all(&framed(&vec![7; 3 << 20])));
    }
    for _ in 0..4 {
        rig.run_until(|rig| !rig.frames.is_empty());
        assert_eq!(rig.frames.drain(..).map(|frame| frame.1.len()).collect::<Vec<_>>(), [3 << 20]);
    }
}

fn a_stalled_frame_gives_way_to_a_connection_that_needs_the_memory(driver: NewDriver) {
    let mut rig = Rig::new(driver, 64 << 10);
    let (mut staller, mut writer) = (rig.client(1), rig.client(2));
    staller.write_all(&framed(&vec![1; 1 << 20])[..20_000]).unwrap();
    rig.run_until(|rig| rig.reactor.pool.lent_bytes() > 20_000);
    writer.write_all(&framed(b"small")).unwrap();
    rig.run_until(|rig| rig.frames.len() == 1);
    assert!(rig.closed.is_empty(), "a small request needs no budget");
    writer.write_all(&framed(&vec![2; 20_000])).unwrap();
    rig.run_until(|rig| rig.frames.len() == 2);
    assert!(matches!(rig.closed[..], [(ConnectionId(1), CloseCause::Stalled)]));
}

fn memory_and_file_ranges_leave_in_order_and_a_short_file_closes_the_connection(driver: NewDriver) {
    let mut rig = Rig::new(driver, 1 << 30);
    let mut client = rig.client(1);
    let contents: Vec<u8> = (0..9 << 20).map(|n: u32| (n % 251) as u8).collect();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&contents).unwrap();
    let (descriptor, size) = (file.as_raw_fd(), contents.len());
    rig.reactor.send(ConnectionId(1), Chunk::Memory("head".into()));
    rig.reactor.send(
        ConnectionId(1),
        Chunk::File { file, descriptor, position: 5, size, is_bulk: false, in_memory: Vec::new() },
    );
    rig.reactor.send(ConnectionId(1), Chunk::Memory("never sent".into()));
    let reader = std::thread::spawn(move || {
        let mut received = Vec::new();
        client.read_to_end(&mut received).map(|_| received)
    });
    rig.run_until(|_| reader.is_finished());
    assert!(reader.join().unwrap().unwrap() == [b"head", &contents[5..]].concat());
    assert!(matches!(rig.closed[..], [(_, CloseCause::Io(_))]));
}

fn a_range_leaves_from_its_copy_in_memory_and_what_a_full_socket_leaves_comes_from_the_file(
    driver: NewDriver,
) {
    const SIZE: usize = 16 << 20;
    let mut rig = Rig::new(driver, 1 << 30);
    let mut client = rig.client(1);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&vec![b'f'; SIZE]).unwrap();
    let (descriptor, copy) = (file.as_raw_fd(), Bytes::from(vec![b'm'; SIZE]));
    for size in [3, SIZE] {
        let (file, in_memory) = (file.try_clone().unwrap(), vec![copy.slice(..2), copy.slice(2..)]);
        let range = Chunk::File { file, descriptor, position: 0, size, is_bulk: false, in_memory };
        rig.reactor.send(ConnectionId(1), range);
        rig.reactor.send(ConnectionId(1), Chunk::Memory("|".into()));
    }
    rig.reactor.flush();
    assert!(copy.is_unique(), "a reader that lags holds no memory");
    let reader = std::thread::spawn(move || {
        let mut received = vec![0; SIZE + 5];
        client.read_exact(&mut received).map(|()| received)
    });
    rig.run_until(|_| reader.is_finished());
    let mut received = reader.join().unwrap().unwrap();
    assert!(received.starts_with(b"mmm|m"));
    received.dedup();
    assert_eq!(received, b"m|mf|");
}

fn a_connection_takes_its_unread_and_unsent_bytes_to_another_reactor(driver: NewDriver) {
    let (mut old, mut new) = (Rig::new(driver, 1 << 20), Rig::new(driver, 1 << 20));
    let (mut client, frame) = (old.client(1), framed(b"a whole request"));
    client.write_all(&frame[..9]).unwrap();
    old.run_until(|rig| rig.reactor.pool.lent_bytes() > 0);
    old.reactor.send(ConnectionId(1), Chunk::Memory("response".into()));
    let detached = old.reactor.detach(ConnectionId(1)).unwrap();
    client.write_all(&frame[9..]).unwrap();
    new.reactor.attach(ConnectionId(7), detached);
    new.run_until(|rig| !rig.frames.is_empty());
    assert_eq!(new.frames, [(ConnectionId(7), "a whole request".into())]);
    assert_eq!((old.reactor.pool.lent_bytes(), old.reactor.memory.unsent_bytes), (0, 0));
    let mut response = [0; 8];
    client.read_exact(&mut response).unwrap();
    assert_eq!(&response, b"response");
}

fn unread_responses_past_the_budget_cost_the_slowest_reader_its_connection(driver: NewDriver) {
    let mut rig = Rig::new(driver, 80 << 20);
    let _clients = [rig.client(1), rig.client(2)];
    rig.reactor.send(ConnectionId(1), Chunk::Memory(vec![0; 64 << 20].into()));
    rig.run_until(|rig| !rig.reactor.connections[&ConnectionId(1)].writable);
    rig.reactor.send(ConnectionId(2), Chunk::Memory(vec![0; 64 << 20].into()));
    rig.run_until(|rig| !rig.closed.is_empty());
    assert!(matches!(rig.closed[..], [(ConnectionId(1), CloseCause::Stalled)]));
}

fn a_full_mailbox_loses_nothing_and_every_letter_wakes_its_reader(driver: NewDriver) {
    let mut rig = Rig::new(driver, 1 << 20);
    let mailbox = Arc::new(Mailbox::new(2, rig.reactor.doorbell.clone()));
    for sender in 0..3 {
        let mailbox = mailbox.clone();
        std::thread::spawn(move || (0..500).for_each(|n| mailbox.post((sender, n))));
    }
    let mut next = [0; 3];
    while next != [500; 3] {
        // The message is posted after the reactor's own timers, so that only the doorbell can end
        // the wait.
        if rig.reactor.doorbell.fall_asleep() {
            rig.reactor.poll(Duration::from_secs(3600));
        }
        rig.reactor.end_wait();
        for (sender, n) in mailbox.drain() {
            assert_eq!(n, next[sender]);
            next[sender] += 1;
        }
    }
}
