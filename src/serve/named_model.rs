//! Finds the model that a request names, and puts another name in its place.

use std::convert::Infallible;
use std::ops::Range;

use axum::http::header::CONTENT_TYPE;
use memchr::memmem;

use super::json_fields;
use super::request_body::BufferedRequest;

pub struct NamedModel {
    pub name: String,
    place: Place,
}

enum Place {
    Json(Range<usize>),
    /// With its boundary.
    Form(String),
    Query,
}

impl NamedModel {
    /// From a JSON body, a multipart form or the query.
    pub async fn find(request: &BufferedRequest) -> Result<Option<Self>, String> {
        let content_type = request.head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let in_body = match multer::parse_boundary(content_type.unwrap_or_default()) {
            _ if request.body.is_empty() => Ok(None),
            Ok(boundary) => match in_form(request, &boundary).await {
                Ok(name) => Ok(name.map(|name| Self { name, place: Place::Form(boundary) })),
                Err(_) => Err("the form is malformed".to_owned()),
            },
            Err(_) => json_fields::string_at(&request.body, "model")
                .map(|found| found.map(|(place, name)| Self { name, place: Place::Json(place) })),
        };
        let in_query = || {
            let mut pairs = form_urlencoded::parse(request.head.uri.query()?.as_bytes());
            pairs
                .find(|(key, _)| key == "model")
                .map(|(_, name)| Self { name: name.into_owned(), place: Place::Query })
        };
        match in_body {
            Ok(named) => Ok(named.filter(|named| !named.name.is_empty()).or_else(in_query)),
            Err(why) => in_query().map(Some).ok_or(why),
        }
    }

    /// Every other byte of the body stays as it is.
    pub fn replace(self, request: &mut BufferedRequest, name: &str) -> Option<()> {
        let (place, text) = match self.place {
            Place::Json(place) => (place, serde_json::to_string(name).ok()?),
            Place::Form(boundary) => {
                let field = format!("\r\n\r\n{}\r\n--{boundary}", self.name);
                let is_the_model = |at: &usize| {
                    let headers = memmem::rfind(&request.body[..*at], format!("--{boundary}").as_bytes())
                        .unwrap_or(0)..*at;
                    memmem::find(&request.body[headers], b" name=\"model\"").is_some()
                };
                let start = memmem::find_iter(&request.body, &field).find(is_the_model)? + 4;
                (start..start + self.name.len(), name.to_owned())
            }
            Place::Query => {
                let (uri, mut query) = (&request.head.uri, form_urlencoded::Serializer::new(String::new()));
                for (key, value) in form_urlencoded::parse(uri.query()?.as_bytes()) {
                    query.append_pair(&key, if key == "model" { name } else { &value });
                }
                request.head.uri = format!("{}?{}", uri.path(), query.finish()).parse().ok()?;
                return Some(());
            }
        };
        request.body =
            [&request.body[..place.start], text.as_bytes(), &request.body[place.end..]].concat().into();
        Some(())
    }
}

async fn in_form(request: &BufferedRequest, boundary: &str) -> multer::Result<Option<String>> {
    let body = futures_util::stream::iter([Ok::<_, Infallible>(request.body.clone())]);
    let mut form = multer::Multipart::new(body, boundary);
    while let Some(field) = form.next_field().await? {
        if field.name() == Some("model") {
            return field.text().await.map(Some);
        }
    }
    Ok(None)
}
