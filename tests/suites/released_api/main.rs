//! Compiles only if every released public item is still there, in a shape that its users can build
//! and match.

#![allow(deprecated, unused_imports, unreachable_patterns, clippy::all)]

/// An exhaustive match, unless the list ends in `_`.
macro_rules! variants {
    ($name:path: $($variant:pat),*) => {
        #[deny(non_snake_case, bindings_with_variant_name)]
        const _: fn($name) = |value| {
            use $name as Enum;
            use Enum::*;
            match value { $($variant => ()),* }
        };
    };
}

/// All the fields of a struct that users can build.
macro_rules! fields {
    ($name:path: $($field:ident),*) => {
        const _: fn($name) -> $name = |value| {
            type Struct = $name;
            Struct { $($field: value.$field),* }
        };
    };
}

macro_rules! some_fields {
    ($name:path: $($field:ident),*) => {
        const _: fn(&$name) = |value| { $(let _ = &value.$field;)* };
    };
}

macro_rules! methods {
    ($name:path: $($method:ident),*) => {
        const _: fn() = || { $(let _ = <$name>::$method;)* };
    };
}

macro_rules! traits {
    ($name:path: $($bound:ident),*) => {
        const _: fn() = || {
            use std::{fmt::Debug, fmt::Display, hash::Hash, str::FromStr};
            fn has<T: $($bound +)*>() {}
            has::<$name>();
        };
    };
}

#[rustfmt::skip]
mod listing;
