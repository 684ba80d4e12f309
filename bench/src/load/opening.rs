//! A socket on its way. Opening blocks, so it has a thread of its own.

use std::sync::mpsc::{self, Receiver, TryRecvError};

use anyhow::Result;
use penstock_client::Error;

use super::MS;
use super::socket::Socket;
use super::worker::Turn;

pub(super) struct Opening {
    thread: Receiver<Result<Box<Socket>>>,
    outcome: Option<Result<Box<Socket>>>,
}

pub(super) enum Progress {
    Waiting,
    Opened(Box<Socket>),
    Failed,
}

impl Opening {
    /// `None` if the broker has no known address.
    pub fn start(node: i32, turn: &mut Turn) -> Option<Self> {
        let (address, dialer) = (turn.routes.address(node)?.clone(), turn.shared.dialer.clone());
        let (opened, thread) = mpsc::channel();
        // A thread that cannot start drops its sender, which counts as a failure.
        let _ = std::thread::Builder::new()
            .spawn(move || drop(opened.send(Socket::open(&address, &dialer).map(Box::new))));
        turn.wake_by(turn.now + MS);
        Some(Self { thread, outcome: None })
    }

    pub fn has_ended(&mut self, turn: &mut Turn) -> bool {
        if self.outcome.is_none() {
            match self.thread.try_recv() {
                Ok(outcome) => self.outcome = Some(outcome),
                Err(TryRecvError::Empty) => turn.wake_by(turn.now + MS),
                Err(gone) => self.outcome = Some(Err(gone.into())),
            }
        }
        self.outcome.is_some()
    }

    /// A refused login or certificate is an error, since trying again would not mend it.
    pub fn poll(&mut self, turn: &mut Turn) -> Result<Progress> {
        self.has_ended(turn);
        match self.outcome.take() {
            None => Ok(Progress::Waiting),
            Some(Ok(socket)) => Ok(Progress::Opened(socket)),
            Some(Err(error)) if matches!(error.downcast_ref(), Some(Error::Denied { .. })) => {
                Err(error)
            }
            Some(Err(_)) => Ok(Progress::Failed),
        }
    }
}
