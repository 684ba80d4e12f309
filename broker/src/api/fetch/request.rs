//! The layout of a Fetch request. A fetch session outlives a request, so the connection keeps the
//! state and starts the work.

use crate::api::prelude::*;

const PARTITION: &[Field] = &[
    INT32,
    since(9, &INT32),
    INT64,
    since(12, &INT32),
    since(5, &INT64),
    INT32,
    since(17, &Tag(0, &UUID)),
    since(18, &Tag(1, &INT64)),
];

impl Handler for FetchRequest {
    const SHAPE: &'static [Field] = &[
        until(14, &INT32),
        INT32,
        INT32,
        INT32,
        INT8,
        since(7, &INT32),
        since(7, &INT32),
        Each(&Struct(&[until(12, &TEXT), since(13, &UUID), Each(&Struct(PARTITION))])),
        since(7, &Each(&Struct(&[until(12, &TEXT), since(13, &UUID), Each(&INT32)]))),
        since(11, &TEXT),
        Tag(0, &TEXT),
        since(15, &Tag(1, &Struct(&[INT32, INT64]))),
    ];

    fn handle(self, _: &mut Call) -> Step {
        Step::Fetch(Box::new(self))
    }
}
