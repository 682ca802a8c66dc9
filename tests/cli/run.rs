//! `ftgen run`

use ftgen::Precision;
use ftgen_runtime::reference::Sample;
use ftgen_testkit::layers::{assert_accurate, assert_same_bits};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::{HIDDEN, MODEL, Scratch, Tensor, tensors};

fn line(options: &str) -> String {
    format!("run {MODEL} --layer 2 --input in --output out {options}").trim().to_owned()
}

#[test]
fn every_element_type_gives_the_reference_s_output() {
    let (scratch, coarse) = (Scratch::new(), |value: &mut f32| *value = (*value * 16.0).round() / 16.0);
    let records = scratch.layer();
    let mut sample = Sample::new(&records.spec, 5, 1);
    sample.x.iter_mut().chain(&mut sample.weights).for_each(coarse);
    sample.ids[..4].copy_from_slice(&[-1, -1, 3, 3]);
    scratch.write_tensors("in", &tensors(&sample));
    assert_eq!(scratch.json(&line("--precision precise --backend cpu --threads 3"))["threads"], 3);
    let y = scratch.read_output("out");
    assert_accurate(&y, &records, &sample.step(), Precision::Precise, "run");

    let x: Vec<_> = sample.x.iter().copied().map(bf16::from_f32).collect();
    let weights: Vec<_> = sample.weights.iter().copied().map(f16::from_f32).collect();
    let ids: Vec<_> = sample.ids.iter().copied().map(i64::from).collect();
    let narrow = [
        Tensor::new("x", Dtype::BF16, HIDDEN, &x),
        Tensor::new("ids", Dtype::I64, 2, &ids),
        Tensor::new("weights", Dtype::F16, 2, &weights),
    ];
    scratch.write_tensors("in", &narrow);
    scratch.succeed(&line("--precision precise --backend cpu --isa portable --reproducible"));
    assert_same_bits(&scratch.read_output("out"), &y, "the same values in other types");
}

#[test]
fn no_tokens_give_no_rows() {
    let scratch = Scratch::new();
    scratch.write_tensors("in", &tensors(&Sample { x: vec![], ids: vec![], weights: vec![] }));
    scratch.succeed(&line(""));
    assert!(scratch.read_output("out").is_empty());
}

#[test]
fn bad_input_is_named_and_leaves_no_output() {
    let scratch = Scratch::new();
    let [x, ids, weights] = tensors(&Sample::new(&scratch.layer().spec, 2, 1));
    let with_ids = |ids: [i64; 4]| vec![x.clone(), Tensor::new("ids", Dtype::I64, 2, &ids), weights.clone()];
    let cases = [
        (vec![x.clone(), ids.clone()], "weights is missing"),
        (vec![Tensor { shape: vec![4, 128], ..x.clone() }, ids.clone(), weights.clone()], "[tokens, 256]"),
        (vec![x.clone(), Tensor { shape: vec![4], ..ids.clone() }, weights.clone()], "ids has the shape [4]"),
        (vec![x.clone(), ids.clone(), Tensor { shape: vec![1, 4], ..weights.clone() }], "weights has the shape"),
        (vec![x.clone(), Tensor { dtype: Dtype::F32, ..ids.clone() }, weights.clone()], "I32 or I64"),
        (with_ids([0, 1, 2, 6]), "id 6 (token 1, route 1) is out of range"),
        (with_ids([-2, 1, 2, 3]), "id -2"),
        (with_ids([1 << 32, 1, 2, 3]), "id 4294967296"),
    ];
    for (tensors, cause) in cases {
        scratch.write_tensors("in", &tensors);
        scratch.refuse(&line(""), cause);
    }
    scratch.write_tensors("in", &[x, ids, weights]);
    scratch.refuse(&line("").replace("--layer 2", "--layer 0"), "layer 0");
    scratch.refuse(&line("--isa avx9"), "avx9");
    scratch.refuse(&line("").replace("--output out", "--output in"), "also an input");
    scratch.refuse(&line("").replace("--output out", "--output absent/out"), "does not exist");
    let whole = scratch.read("in");
    for damaged in [&whole[..whole.len() - 1], b"PK\x03\x04 a zip file", b""] {
        std::fs::write(scratch.path("in"), damaged).unwrap();
        scratch.refuse(&line(""), "not a safetensors file, or a truncated one");
    }
    assert!(!scratch.path("out").exists());
}
