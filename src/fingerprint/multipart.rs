//! Multipart bodies, read strictly: one that parsers could split in different ways is not read.

use http::{HeaderMap, header::CONTENT_TYPE};
use httparse::Header;
use memchr::memmem;

use super::{
    encoder::{Encoder, Tag},
    media_type::{self, MediaType, lowercase},
    pointer::skip_byte_order_mark,
};

const MAX_PART_HEADERS: usize = 32;

/// The bytes of each part called `name`, in order. `None` if the body may have such a part but
/// is too malformed to tell.
pub(crate) fn values<'a>(headers: &HeaderMap, body: &'a [u8], name: &str) -> Option<Vec<&'a [u8]>> {
    let read = || {
        let (_, parameters) = media_type::split(headers.get(CONTENT_TYPE)?.as_bytes());
        let boundary = parameters.flatten().find(|it| it.is(b"boundary"))?.value;
        let mut values = Vec::new();
        for part in Multipart::parse(skip_byte_order_mark(body), boundary)?.parts {
            if part.is_called(name.as_bytes())? {
                values.push(part.content);
            }
        }
        Some(values)
    };
    read().or_else(|| memmem::find(body, name.as_bytes()).is_none().then(Vec::new))
}

pub(super) struct Multipart<'a> {
    preamble: &'a [u8],
    parts: Vec<Part<'a>>,
    epilogue: &'a [u8],
}

impl<'a> Multipart<'a> {
    pub(super) fn parse(body: &'a [u8], boundary: &[u8]) -> Option<Self> {
        // Some parsers take a bare line feed for a line end, so look for that and demand the rest.
        let line_start = [b"\n--", boundary].concat();
        let delimiter = &line_start[1..];
        let next_delimiter = memmem::Finder::new(&line_start);

        let first = memmem::find(body, delimiter)?;
        let preamble = match &body[..first] {
            [] => &[],
            text => text.strip_suffix(b"\r\n")?,
        };
        let mut rest = &body[first + delimiter.len()..];
        let mut parts = Vec::new();
        while !rest.starts_with(b"--") {
            rest = skip_padding(rest).strip_prefix(b"\r\n")?;
            let end = next_delimiter.find(rest)?;
            parts.push(Part::parse(rest[..end].strip_suffix(b"\r")?)?);
            rest = &rest[end + line_start.len()..];
        }
        let rest = skip_padding(&rest[2..]);
        let epilogue = match rest {
            [] => rest,
            _ => rest.strip_prefix(b"\r\n")?,
        };
        next_delimiter.find(rest).is_none().then_some(Self {
            preamble,
            parts,
            epilogue,
        })
    }

    pub(super) fn encode(&self, encoder: &mut Encoder) {
        encoder.field(self.preamble);
        encoder.count(self.parts.len());
        for part in &self.parts {
            part.encode(encoder);
        }
        encoder.field(self.epilogue);
    }
}

fn skip_padding(mut rest: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', tail @ ..] = rest {
        rest = tail;
    }
    rest
}

struct Part<'a> {
    /// Sorted by name. One name's repeats keep their order.
    headers: Vec<Header<'a>>,
    content: &'a [u8],
}

impl<'a> Part<'a> {
    fn parse(part: &'a [u8]) -> Option<Self> {
        let mut slots = [httparse::EMPTY_HEADER; MAX_PART_HEADERS];
        let Ok(httparse::Status::Complete((length, headers))) =
            httparse::parse_headers(part, &mut slots)
        else {
            return None;
        };
        let (head, content) = part.split_at_checked(length)?;
        // Parsers disagree on where a head ends if it is empty or its lines end in another way.
        if !head.ends_with(b"\r\n\r\n") {
            return None;
        }
        let mut headers = headers.to_vec();
        headers.sort_by(|a, b| lowercase(a.name.as_bytes()).cmp(lowercase(b.name.as_bytes())));
        Some(Self { headers, content })
    }

    /// Whether any disposition gives the part this name, since parsers differ on which repeat
    /// wins. `None` if one could be read as giving it.
    fn is_called(&self, name: &[u8]) -> Option<bool> {
        let dispositions = self.headers.iter().filter(|header| is_disposition(header));
        for header in dispositions.filter(|it| memmem::find(it.value, name).is_some()) {
            for parameter in media_type::split(header.value).1 {
                let parameter = parameter?;
                if parameter.is(b"name") && parameter.value == name {
                    return Some(true);
                }
                if looks_like_parameter(parameter.value) && parameter.value.contains(&b'=') {
                    return None;
                }
            }
        }
        Some(false)
    }

    /// Every header counts, since any of them can change what the content means.
    fn encode(&self, encoder: &mut Encoder) {
        encoder.count(self.headers.len());
        for header in &self.headers {
            encoder.lowercase_field(header.name.as_bytes());
            let has_parameters = header.name.eq_ignore_ascii_case("content-type")
                || is_disposition(header) && is_plain_disposition(header.value);
            match has_parameters.then(|| MediaType::parse(header.value)) {
                Some(Some(value)) => value.encode(encoder),
                _ => {
                    encoder.tag(Tag::ExactValue);
                    encoder.field(header.value);
                }
            }
        }
        encoder.field(self.content);
    }
}

fn is_disposition(header: &Header<'_>) -> bool {
    header.name.eq_ignore_ascii_case("content-disposition")
}

/// Whether every respelling of this disposition reads the same. multer, which axum uses, searches
/// the text for `name` and `filename`, so it is swayed by case, tabs, `filename*` and values that
/// look like parameters.
fn is_plain_disposition(value: &[u8]) -> bool {
    let (kind, mut parameters) = media_type::split(value);
    kind.eq_ignore_ascii_case(b"form-data")
        && !value.contains(&b'\t')
        && parameters.all(|parameter| {
            parameter.is_some_and(|it| {
                matches!(it.name, b"name" | b"filename") && !looks_like_parameter(it.value)
            })
        })
}

fn looks_like_parameter(value: &[u8]) -> bool {
    value
        .split(|byte| matches!(byte, b' ' | b'\t' | b';'))
        .skip(1)
        .any(|word| word.starts_with(b"name") || word.starts_with(b"filename"))
}
