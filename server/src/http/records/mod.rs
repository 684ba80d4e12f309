//! Finds records for the console, and turns them into text.

mod filter;
mod reading;
mod shown;

pub(crate) use filter::Filter;
pub(crate) use reading::{Cursor, Reading, read_one};
pub(crate) use shown::{Limits, Shower};
