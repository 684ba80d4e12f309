"""`scripts/check-cycles`, on a crate whose module `b` uses `a`, and whose `a` varies."""

import subprocess

import pytest

from cluster import REPOSITORY

LIB = """
mod a;
mod b;
pub use b::{Thing as Renamed, deep::*};
pub use std::io::Error;
"""
B = "use crate::a::A;\npub struct Thing;\npub mod deep { pub fn globbed() {} }\n"


def check(root, a, inner=""):
    files = {
        "Cargo.toml": '[workspace]\nmembers = ["demo"]\n',
        "demo/src/lib.rs": LIB,
        "demo/src/a/mod.rs": f"mod inner;\n{a}",
        "demo/src/a/inner.rs": inner,
        "demo/src/b.rs": B,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [REPOSITORY / "scripts/check-cycles", "."]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.stderr == ""
    return done.returncode, done.stdout.splitlines()


def cycle(place):
    edges = [f"  demo/src/a/{place}: a uses b", "  demo/src/b.rs:1: b uses a"]
    return 1, ["error: modules of demo form a cycle: a, b", *edges]


@pytest.mark.parametrize(
    "code",
    [
        "use crate::b::Thing;",
        "use super::b;",
        "use crate::{Error, a::{A, inner}, b::{self, deep::globbed}};",
        "use {std::fmt, crate::b};",
        "use crate::Renamed;",
        "use crate::*; fn f(_: Renamed) {}",
        "fn f() { crate::globbed() }",
        "fn f<'a>(_: &'a str) { g('\"', crate::b::Thing, '\"') }",
        "mod nested { use super::super::b; }",
        "#[cfg(test)] use std::{fmt, io}; use crate::b;",
        "struct S { #[cfg(test)] x: u8, y: crate::b::Thing }",
        "#[cfg(not(test))] use crate::b;",
    ],
)
def test_a_cycle_is_named_with_a_line_for_each_edge(tmp_path, code):
    assert check(tmp_path, code) == cycle("mod.rs:2")


def test_a_submodule_counts_as_its_top_level_module(tmp_path):
    assert check(tmp_path, "", inner="\n\nuse super::super::b;") == cycle("inner.rs:3")
    assert check(tmp_path, "", inner="use super::b;") == (0, [])
    assert check(tmp_path, "", inner="#![cfg(test)]\nuse crate::b;") == (0, [])


@pytest.mark.parametrize(
    "code",
    [
        "use crate::Error; pub(crate) fn b() {}",
        "use crate::*; fn f(_: Error) {}",
        "/// See [`crate::b`].\n/* crate::b\n */",
        'const S: [&str; 2] = ["\\" crate::b", r#"" crate::b"#];',
        "#[cfg(test)] mod tests { use crate::b; }",
        "#[cfg(test)] mod absent;",
        "#[cfg(all(test, unix))] #[inline] fn f<T, U>() { crate::globbed() }",
    ],
)
def test_comments_strings_tests_and_other_crates_make_no_cycle(tmp_path, code):
    assert check(tmp_path, code) == (0, [])
