//! The docs' tables are printed from the code's. `FTGEN_BLESS=1` rewrites them.

use std::fs;
use std::path::Path;

use ftgen_checkpoint::{FAMILIES, Model, ModelOptions, describe_numbers, preset_names};
use ftgen_formats::{Codes, Encoding, Factor, Field, Format, GgmlType, LayerSpec, RecordLayout, Role};

use crate::support::ROOT;

/// The page's table with this heading row must have these rows.
fn assert_table<const N: usize>(page: &mut String, heading: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let heading = line(&heading.map(Into::into));
    let table = format!("{heading}{}|\n{}", "|---".repeat(N), rows.map(|row| line(&row)).collect::<String>());
    let start = page.find(&heading).expect(&heading);
    let end = page[start..].find("\n\n").map_or(page.len(), |length| start + length + 1);
    assert!(std::env::var_os("FTGEN_BLESS").is_some() || page[start..end] == table, "set FTGEN_BLESS=1 for:\n{table}");
    page.replace_range(start..end, &table);
}

fn check_page(name: &str, check: impl FnOnce(&mut String)) {
    let path = Path::new(ROOT).join("docs").join(name);
    let original = fs::read_to_string(&path).unwrap();
    let mut page = original.clone();
    check(&mut page);
    if page != original {
        fs::write(path, page).unwrap();
    }
}

fn describe_field(field: &Field) -> Option<String> {
    let role = match field.role {
        Role::Scale | Role::BlockScale => "scale",
        Role::Min | Role::BlockMin => "min",
        Role::Zero => "zero",
        Role::IndexHigh | Role::Flags => return None,
    };
    let encoding = match field.encoding {
        Encoding::Integer(integer) => format!("{}-bit", integer.bits),
        Encoding::Float(float) => format!("{float:?}").to_lowercase(),
    };
    Some(format!("{encoding} {role} per {}{}", field.period, if field.shared { " x 128 rows" } else { "" }))
}

fn format_row(name: &str) -> [String; 6] {
    let spec = LayerSpec::uniform(name, [2048, 512, 1, 1]).unwrap();
    let format = &spec.up.format;
    let codes = match format.codes {
        Codes::Integer(integer) => format!("{}-bit integer", integer.bits),
        Codes::Table(_) => "4-bit table".into(),
        Codes::Codebook(grid) => format!("{}-bit index per {}", grid.index_bits(), grid.width()),
        Codes::Float(float) => format!("{float:?}").to_lowercase(),
    };
    let factor = match spec.up.factor {
        Factor::None => None,
        Factor::PerRow => Some("scale per row".into()),
        Factor::PerMatrix | Factor::Divisor => Some("scale per matrix".into()),
    };
    let fields = format.fields.iter().filter_map(describe_field).chain(factor).collect::<Vec<_>>().join(", ");
    let ggml = GgmlType::ALL.iter().find(|kind| kind.format == name);
    let stored_bytes = ggml.map_or(spec.source_bytes(), |kind| 3 * 2048 * 512 / kind.columns * kind.bytes) as f64;
    let bits = format!("{:.2}", 8.0 * stored_bytes / (3.0 * 2048.0 * 512.0));
    let growth = format!("{:.1}%", 100.0 * (RecordLayout::new(&spec).bytes as f64 / stored_bytes - 1.0));
    [format!("`{name}`"), codes, fields, ggml.map_or(String::new(), |kind| kind.id.to_string()), bits, growth]
}

#[test]
fn the_format_table_is_the_code_s() {
    let heading = ["Format", "Codes", "Shared by columns", "ggml block type", "Stored bits", "Packing adds"];
    check_page("formats.md", |page| assert_table(page, heading, Format::names().map(format_row)));
}

#[test]
fn the_family_and_preset_tables_are_the_code_s() {
    let quoted = |names: &[&str]| names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    let families = FAMILIES.iter().map(|family| {
        let weight = if family.weight_on_input { ", weight on the input" } else { "" };
        let math =
            family.math.map_or_else(|why| format!("refused: {why}"), |math| format!("`{}`{weight}", math.name()));
        [family.name.into(), quoted(family.model_types), quoted(family.gguf_names), math]
    });
    let presets = preset_names().map(|name| {
        let model = Model::open(name, &ModelOptions::default()).unwrap();
        let spec @ LayerSpec { hidden, intermediate, experts, top_k, .. } = &model.layers()[0].spec;
        let numbers: Vec<_> = model.layers().iter().map(|layer| layer.number).collect();
        let layers = Some(describe_numbers(numbers.clone())).filter(|runs| !runs.contains(','));
        let layers = layers.unwrap_or(format!("{} of {}-{}", numbers.len(), numbers[0], numbers[numbers.len() - 1]));
        [
            quoted(&[name]),
            format!("{hidden}, {intermediate}, {experts}, {top_k}"),
            layers,
            quoted(&[&spec.format_name()]),
        ]
    });
    check_page("checkpoints.md", |page| {
        assert_table(page, ["Family", "`model_type`", "GGUF architecture", "Activation"], families);
        assert_table(
            page,
            ["Preset", "Hidden, intermediate, experts, top-k", "Expert layers", "Default format"],
            presets,
        );
    });
}
