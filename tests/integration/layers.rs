//! Imports point down the layers of `docs/architecture.md`, and no files import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Top first. A layer may import from the rows below it, and from those to its right in its own row.
const OUTSIDE: &[&[&str]] = &[
    &["cli"],
    &["serve"],
    &["snapshot", "telemetry"],
    &["ops"],
    &["store", "target", "gpu"],
    &["os"],
    &["abi"],
];
const INSIDE: &[&[&str]] = &[
    &["shim::start"],
    &["shim::control"],
    &["shim::direct"],
    &["shim::staged"],
    &["shim::memory", "shim::intercept"],
    &["shim::sys"],
    &["os"],
    &["abi"],
];
const SIMULATOR: &[&[&str]] = &[&["sim"], &["os"], &["abi"]];

type Name = Vec<String>;

#[derive(Default)]
struct Source {
    /// Every path that it names, from the crate's root.
    imports: BTreeSet<Name>,
    /// What it passes on with `pub use`.
    exports: BTreeMap<String, Name>,
}

fn rust_files(dir: &Path, found: &mut Vec<PathBuf>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            rust_files(&path, found);
        } else if path.extension().is_some_and(|kind| kind == "rs") {
            found.push(path);
        }
    }
}

fn module_of(file: &Path) -> Name {
    let parts =
        file.with_extension("").iter().map(|part| part.to_string_lossy().into_owned()).collect::<Vec<_>>();
    parts.into_iter().filter(|part| !["src", "mod", "lib", "main"].contains(&&**part)).collect()
}

/// Reads `a::b::{c, d::e}` from the front of `tokens`. Returns each path in it, and what follows.
fn paths<'a>(mut tokens: &'a [TokenTree], mut start: Name, found: &mut Vec<Name>) -> &'a [TokenTree] {
    let is = |token: &TokenTree, mark| matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark);
    loop {
        match tokens {
            [TokenTree::Group(group), rest @ ..] if group.delimiter() == Delimiter::Brace => {
                let inside: Vec<_> = group.stream().into_iter().collect();
                for item in inside.split(|token| is(token, ',')).filter(|item| !item.is_empty()) {
                    paths(item, start.clone(), found);
                }
                return rest;
            }
            [TokenTree::Ident(name), a, b, rest @ ..] if is(a, ':') && is(b, ':') => {
                start.push(name.to_string());
                tokens = rest;
            }
            _ => {
                start.extend(
                    tokens
                        .first()
                        .filter(|last| matches!(last, TokenTree::Ident(_)))
                        .map(ToString::to_string),
                );
                found.push(start);
                return tokens.get(1..).unwrap_or_default();
            }
        }
    }
}

impl Source {
    fn scan(&mut self, code: TokenStream, module: &Name, modules: &BTreeSet<Name>) {
        let tokens: Vec<_> = code.into_iter().collect();
        let (mut rest, mut before) = (&tokens[..], [String::new(), String::new()]);
        while let [token, after @ ..] = rest {
            let word = token.to_string();
            let is_child = modules.contains(&[&module[..], std::slice::from_ref(&word)].concat());
            let starts_path = (is_child || ["crate", "self", "super"].contains(&&*word))
                && matches!(after, [a, b, ..] if a.to_string() == ":" && b.to_string() == ":");
            if starts_path {
                let mut found = Vec::new();
                rest = paths(rest, Vec::new(), &mut found);
                for path in found {
                    let mut name = module.clone();
                    for part in &path {
                        match &**part {
                            "crate" => name.clear(),
                            "super" => _ = name.pop(),
                            "self" => {}
                            _ => name.push(part.clone()),
                        }
                    }
                    if before == ["pub", "use"] {
                        self.exports.insert(name.last().unwrap().clone(), name);
                    } else {
                        self.imports.insert(name);
                    }
                }
            } else {
                rest = after;
                if let TokenTree::Group(group) = token {
                    let inner = [&module[..], &before[1..]].concat();
                    self.scan(
                        group.stream(),
                        if before[0] == "mod" && before[1] != ";" { &inner } else { module },
                        modules,
                    );
                }
            }
            before = [
                std::mem::take(&mut before[1]),
                if matches!(token, TokenTree::Group(_)) { String::new() } else { word },
            ];
        }
    }
}

/// For each file, the other files that define what it imports.
fn graph(files: BTreeMap<Name, String>) -> BTreeMap<Name, BTreeSet<Name>> {
    let modules: BTreeSet<_> = files.keys().cloned().collect();
    let scan = |(module, text): (&Name, &String)| {
        let mut source = Source::default();
        source.scan(text.parse().unwrap(), module, &modules);
        (module.clone(), source)
    };
    let sources: BTreeMap<_, _> = files.iter().map(scan).collect();
    let definer = |name: &Name| {
        let mut name = name.clone();
        loop {
            let length = (0..=name.len()).rfind(|length| modules.contains(&name[..*length])).unwrap_or(0);
            match name.get(length).and_then(|item| sources.get(&name[..length])?.exports.get(item)) {
                Some(origin) => name = origin.clone(),
                None => return name[..length].to_vec(),
            }
        }
    };
    let edges = |(module, source): (&Name, &Source)| {
        // Passing on what lies in another directory is an import too.
        let passed_on = source.exports.values().filter(|name| !name.starts_with(module));
        let imported = source.imports.iter().chain(passed_on).map(definer);
        (module.clone(), imported.filter(|other| other != module && !other.is_empty()).collect())
    };
    sources.iter().map(edges).collect()
}

fn faults(graph: &BTreeMap<Name, BTreeSet<Name>>) -> Vec<String> {
    let mut faults = Vec::new();
    // The roots only list their modules.
    for (module, imports) in graph.iter().filter(|(module, _)| !module.is_empty() && **module != ["shim"]) {
        let layers = [("shim", INSIDE), ("sim", SIMULATOR)].into_iter().find(|(root, _)| module[0] == *root);
        let order = layers.map_or(OUTSIDE, |(_, layers)| layers).concat();
        let rank = |name: &Name| {
            order.iter().position(|layer| (name.join("::") + "::").starts_with(&format!("{layer}::")))
        };
        let Some(own) = rank(module) else {
            faults.push(format!("{} is in no layer", module.join("::")));
            continue;
        };
        let points_up = imports.iter().filter(|import| rank(import).is_none_or(|theirs| theirs < own));
        faults.extend(
            points_up.map(|import| format!("{} imports {} from above", module.join("::"), import.join("::"))),
        );

        let (mut seen, mut routes) = (BTreeSet::new(), vec![vec![module]]);
        while let Some(route) = routes.pop() {
            let next = &graph[*route.last().unwrap()];
            if next.contains(module) {
                let names: Vec<_> = route.iter().chain([&module]).map(|name| name.join("::")).collect();
                faults.push(format!("a circle: {}", names.join(" -> ")));
                break;
            }
            routes.splice(
                0..0,
                next.iter().filter(|name| seen.insert(*name)).map(|name| [&route[..], &[name]].concat()),
            );
        }
    }
    faults
}

#[test]
fn no_import_points_up_or_closes_a_circle() {
    let mut files = Vec::new();
    ["src", "shim", "sim"].into_iter().for_each(|dir| rust_files(Path::new(dir), &mut files));
    let graph =
        graph(files.iter().map(|file| (module_of(file), fs::read_to_string(file).unwrap())).collect());
    assert!(graph.values().map(BTreeSet::len).sum::<usize>() > 500);
    let faults = faults(&graph);
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn both_faults_are_found_however_the_import_is_written() {
    let faults_of = |code: &str| {
        let files = [
            ("src/ops/mod.rs", "mod a; mod b; pub use self::a::A;"),
            ("src/ops/a.rs", "use super::b::B;"),
            ("src/ops/b.rs", code),
            ("src/cli/mod.rs", ""),
            ("src/os/mod.rs", ""),
        ];
        faults(&graph(files.map(|(file, text)| (module_of(Path::new(file)), text.to_owned())).into()))
            .join("\n")
    };
    assert_eq!(faults_of("use crate::os::X; mod tests { use super::*; }"), "");
    for code in
        ["use crate::{os, cli::{self, X}};", "fn f() { m!(crate::cli::f()) }", "pub use crate::cli::X;"]
    {
        assert_eq!(faults_of(code), "ops::b imports cli from above", "{code}");
    }
    for code in ["use super::A;", "fn f() { crate::ops::a::f() }", "mod tests { use super::super::a; }"] {
        assert!(faults_of(code).contains("a circle: ops::a -> ops::b -> ops::a"), "{code}");
    }
}
