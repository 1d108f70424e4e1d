//! What each of the API's requests does.

use std::path::PathBuf;

use anyhow::Context;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tallyvm_machine::control::{ExtraRequest, Name, Vm};

use super::metrics;
use crate::ps::{JSON_VERSION, Row};
use crate::{remedy, snapshot, stop, text, vms};

const OPENAPI: &str = include_str!("../../../../docs/openapi.json");
const JSON: &str = "application/json";

type Outcome = anyhow::Result<Response<String>>;
type Handler = fn(&Vm, &[u8]) -> Outcome;

const ROUTES: [(&str, &str, Handler); 8] = [
    ("GET", "/v1/vm", |vm, _| {
        Ok(with_json(StatusCode::OK, json!(row(vm)?)))
    }),
    ("GET", "/v1/losses", losses),
    ("POST", "/v1/pause", |vm, _| {
        pass_on(vm, &ExtraRequest::Pause)
    }),
    ("POST", "/v1/resume", |vm, _| {
        pass_on(vm, &ExtraRequest::Resume)
    }),
    ("POST", "/v1/snapshot", take_a_snapshot),
    ("POST", "/v1/stop", stop),
    ("GET", "/metrics", |vm, _| {
        Ok(with_body(
            prometheus::TEXT_FORMAT,
            metrics::render(vm, &row(vm)?)?,
        ))
    }),
    ("GET", "/openapi.json", |_, _| {
        Ok(with_body(JSON, OPENAPI.into()))
    }),
];

/// The client's mistake, rather than something that the VM cannot do.
#[derive(Debug, thiserror::Error)]
#[error("the request's body is wrong: {0}; /openapi.json describes it")]
struct BadBody(String);

pub(super) fn answer(vm: &Name, method: &Method, path: &str, body: &[u8]) -> Response<String> {
    let Some(&(wanted, _, handle)) = ROUTES.iter().find(|route| route.1 == path) else {
        return failure(
            StatusCode::NOT_FOUND,
            "there is no such path; /openapi.json lists them",
        );
    };
    if method != wanted {
        let mut response = failure(StatusCode::METHOD_NOT_ALLOWED, &format!("use {wanted}"));
        (response.headers_mut()).insert(ALLOW, HeaderValue::from_static(wanted));
        return response;
    }
    vms::find(vm)
        .and_then(|vm| handle(&vm, body))
        .unwrap_or_else(|error| {
            let status = match error.is::<BadBody>() {
                true => StatusCode::BAD_REQUEST,
                false => StatusCode::CONFLICT,
            };
            failure(status, &remedy::describe(&error))
        })
}

pub(super) fn failure(status: StatusCode, why: &str) -> Response<String> {
    with_json(status, json!({ "error": why }))
}

fn with_json(status: StatusCode, mut object: Value) -> Response<String> {
    object["version"] = JSON_VERSION.into();
    let mut response = with_body(JSON, text::json(&object).unwrap_or_default());
    *response.status_mut() = status;
    response
}

fn with_body(kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn empty(status: StatusCode) -> Outcome {
    Ok(Response::builder().status(status).body(String::new())?)
}

/// No body is an empty object. One from a file may start with a byte order mark.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, BadBody> {
    let body = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .trim_ascii();
    let body = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(body).map_err(|error| BadBody(error.to_string()))
}

fn row(vm: &Vm) -> anyhow::Result<Row> {
    Row::ask(vm).context("the VM has ended")
}

fn losses(vm: &Vm, _: &[u8]) -> Outcome {
    let row = row(vm)?;
    // An empty list would say that nothing was lost.
    anyhow::ensure!(row.uptime.is_some(), "the VM does not answer");
    let body = json!({ "estimated": row.estimated, "losses": row.losses });
    Ok(with_json(StatusCode::OK, body))
}

fn pass_on(vm: &Vm, request: &ExtraRequest) -> Outcome {
    vms::call(vm, request)?;
    empty(StatusCode::NO_CONTENT)
}

fn take_a_snapshot(vm: &Vm, body: &[u8]) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wish {
        path: PathBuf,
        #[serde(default)]
        stop: bool,
    }
    let Wish { path, stop } = parse(body)?;
    if !path.is_absolute() {
        return Err(BadBody("`path` must be absolute".into()).into());
    }
    snapshot::take(vm, &path, stop)?;
    empty(StatusCode::NO_CONTENT)
}

fn stop(vm: &Vm, body: &[u8]) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wish {
        #[serde(default)]
        now: bool,
    }
    stop::begin(vm, parse::<Wish>(body)?.now)?;
    empty(StatusCode::ACCEPTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_openapi_file_has_these_routes_and_no_others() {
        let file: Value = serde_json::from_str(OPENAPI).unwrap();
        assert_eq!(file["paths"].as_object().unwrap().len(), ROUTES.len());
        for (method, path, _) in ROUTES {
            assert!(
                file["paths"][path][method.to_lowercase()].is_object(),
                "{path}"
            );
        }
    }
}
