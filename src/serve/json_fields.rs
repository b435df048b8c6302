//! Finds a top-level string in a JSON object without parsing the rest. That takes no memory, and passes over the `NaN`
//! and `Infinity` that Python writes.

use std::ops::Range;

/// Of a key or a value, as written.
const LONGEST: usize = 4096;

/// The place of the key's value with its quotes, and its text. As in Python, the last of two counts. An error never
/// quotes the body.
pub fn string_at(body: &[u8], key: &str) -> Result<Option<(Range<usize>, String)>, String> {
    let start =
        body.len() - body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start().len();
    if body.get(start) != Some(&b'{') {
        return Err("the body is no JSON object".to_owned());
    }
    let text_of = |place: Range<usize>| {
        serde_json::from_slice::<String>(body.get(place).filter(|it| it.len() <= LONGEST)?).ok()
    };
    let (mut at, mut depth, mut last_string, mut found) = (start, 0usize, 0..0, None);
    while let Some(byte) = body.get(at) {
        match byte {
            b'"' => {
                last_string = at..end_of_string(body, at).ok_or("a string in the body is never closed")?;
                at = last_string.end - 1;
            }
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Ok(found),
            b'}' | b']' => depth -= 1,
            b':' if depth == 1
                && text_of(std::mem::take(&mut last_string)).is_some_and(|text| text == key) =>
            {
                let value = body.len() - body[at + 1..].trim_ascii_start().len();
                let place = (body.get(value) == Some(&b'"'))
                    .then(|| Some(value..end_of_string(body, value)?))
                    .flatten();
                found = place.and_then(|place| Some((place.clone(), text_of(place)?)));
                if found.is_none() && !body[value..].starts_with(b"null") {
                    return Err(format!("`{key}` must be a string of up to {LONGEST} bytes"));
                }
            }
            _ => {}
        }
        at += 1;
    }
    Err("the body ends too soon".to_owned())
}

/// Past the closing quote of the string that opens at `start`.
fn end_of_string(body: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        at += memchr::memchr2(b'"', b'\\', body.get(at..)?)?;
        if body[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn model(body: &str) -> Result<Option<String>, String> {
        Ok(string_at(body.as_bytes(), "model")?.map(|(_, text)| text))
    }

    #[test]
    fn python_s_numbers_pass_and_a_wrong_type_is_not_echoed() {
        assert_eq!(model(r#"{"a": [-Infinity, NaN], "mod\u0065l" : "b"}"#), Ok(Some("b".to_owned())));
        assert_eq!(model(r#"{"model": null, "a": {"model": "b"}}"#), Ok(None));
        for body in [r#"{"model": ["secret"]}"#, r#""secret""#, r#"{"model": "secret"#, r#"{"secret": 1"#] {
            assert!(!model(body).unwrap_err().contains("secret"));
        }
    }

    proptest! {
        #![proptest_config(crate::abi::seeded(300))]

        #[test]
        fn it_agrees_with_a_parser(name in ".{0,20}", other in r#"["\\{}\[\]:,model é]{0,30}"#) {
            let body = json!({ "a": other, "b": { "model": other }, "model": name, "z": [other, "model"] }).to_string();
            let (place, text) = string_at(body.as_bytes(), "model").unwrap().unwrap();
            prop_assert_eq!((&body[place], text), (&*json!(name).to_string(), name));
            let _ = string_at(format!("{{{other}").as_bytes(), "model");
        }
    }
}
