use std::fmt::Write;

use super::Results;

const COLOURS: [&str; 5] = ["#0b6e99", "#d9822b", "#3d8b40", "#a3329b", "#555555"];

/// Successes against offered load, both as a share of the store's capacity.
pub(super) fn draw(results: &Results) -> String {
    let x = |factor: f64| 70.0 + (factor / 0.4).ln() / (12.0_f64 / 0.4).ln() * 440.0;
    let y = |share: f64| 290.0 - share * 200.0;
    let mut svg = r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="345" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="16" y="24" font-weight="bold">Successes, as a share of what the store can take</text>
<text x="290" y="332" text-anchor="middle">Offered load, as a multiple of what the store can take</text>
"#
    .to_owned();
    let mut draw = |element: std::fmt::Arguments<'_>| writeln!(svg, "{element}").unwrap();
    for percent in (0..=120).step_by(20) {
        let y = y(f64::from(percent) / 100.0);
        draw(format_args!(
            r##"<path d="M70 {y:.0}H510" stroke="#dddddd"/>"##
        ));
        draw(format_args!(
            r#"<text x="62" y="{:.0}" text-anchor="end">{percent}%</text>"#,
            y + 4.0
        ));
    }
    for (factor, ..) in results.iter().take(1).flat_map(|(_, floods)| floods) {
        draw(format_args!(
            r#"<text x="{:.0}" y="310" text-anchor="middle">{factor}×</text>"#,
            x(*factor)
        ));
    }
    for (index, ((kind, floods), colour)) in results.iter().zip(COLOURS).enumerate() {
        let points = floods.iter().map(|(factor, capacity, flood)| {
            format!(
                "{:.0},{:.0} ",
                x(*factor),
                y(flood.successes_per_second / capacity)
            )
        });
        let (points, top) = (points.collect::<String>(), 80 + index * 22);
        draw(format_args!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        draw(format_args!(
            r#"<rect x="528" y="{top}" width="12" height="12" fill="{colour}"/>"#
        ));
        draw(format_args!(
            r#"<text x="546" y="{}">{}</text>"#,
            top + 11,
            kind.name
        ));
    }
    svg + "</svg>\n"
}
