use std::fmt::Write;

/// Requests a second: this crate's, and those of what it is compared with.
pub struct Row {
    pub label: String,
    pub ours: f64,
    pub other: (&'static str, f64),
}

/// A bar chart, with a pair of bars for each row.
pub fn draw(rows: &[Row]) -> String {
    let rates = rows.iter().flat_map(|row| [row.ours, row.other.1]);
    let (highest, height) = (rates.fold(0.0, f64::max), 50 + rows.len() * 50);
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="16" y="24" font-weight="bold">Requests a second over loopback (longer is better)</text>
"#
    );
    for (index, row) in rows.iter().enumerate() {
        let (top, label) = (44 + index * 50, &row.label);
        writeln!(svg, r#"<text x="16" y="{}">{label}</text>"#, top + 21).unwrap();
        let ours = ("tower-idempotency", row.ours);
        for (y, (name, rate), colour) in [(top, ours, "#0b6e99"), (top + 17, row.other, "#d9822b")]
        {
            let width = rate / highest * 360.0;
            let (end, baseline) = (212.0 + width, y + 12);
            writeln!(
                svg,
                r#"<rect x="206" y="{y}" width="{width:.0}" height="15" fill="{colour}"/>
<text x="{end:.0}" y="{baseline}">{:.1}k {name}</text>"#,
                rate / 1000.0
            )
            .unwrap();
        }
    }
    svg + "</svg>\n"
}
