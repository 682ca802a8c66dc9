use ftgen::{DeviceArray, Dtype, Step};

use super::*;

fn array<T>(values: &mut [T], dtype: Dtype) -> DeviceArray {
    DeviceArray { address: values.as_mut_ptr() as u64, dtype }
}

/// The inputs lie in one arena, as a graph allocator has them, and `y` slides over them all.
#[test]
fn routes_may_lie_apart_and_y_may_overlap_any_input() {
    let (mut experts, hidden, tokens) = (load(), layer().hidden, 5);
    let sample = Sample::new(&layer(), tokens, 1);
    let (expected, values) = (forward(&mut experts, &sample), tokens * hidden);
    let ids = sample.ids.chunks(2).flat_map(|ids| [ids[0], ids[1], 99].map(|id| f32::from_bits(id as u32)));
    let weights = sample.weights.chunks(2).flat_map(|weights| [weights[0], weights[1], f32::NAN, f32::NAN]);
    let inputs: Vec<_> = sample.x.iter().copied().chain(ids).chain(weights).chain(vec![0.0; values]).collect();
    for y_at in [0, 7, values - 1, values + 15, values + 35] {
        let mut arena = inputs.clone();
        let floats = array(&mut arena, Dtype::F32);
        let ids = DeviceArray { dtype: Dtype::I32, ..floats.skip(values) };
        let mut step = Step::new(tokens, 2, floats, ids, floats.skip(values + 15), floats.skip(y_at));
        (step.ids_stride, step.weights_stride) = (3, 4);
        // SAFETY: the arrays lie within the arena.
        unsafe { experts.run(0, &step) }.unwrap();
        assert_same_bits(&arena[y_at..][..values], &expected, &format!("y at {y_at}"));
    }
    let statistics = experts.statistics().unwrap();
    assert_eq!((statistics.steps, statistics.tokens, experts.report().unwrap().steps), (6, 30, 6));
}

#[test]
fn impossible_strides_are_refused_and_not_counted() {
    let (mut experts, mut sample) = (load(), Sample::new(&layer(), 3, 1));
    let (x, ids) = (array(&mut sample.x, Dtype::F32), array(&mut sample.ids, Dtype::I32));
    let mut step = Step::new(3, 2, x, ids, array(&mut sample.weights, Dtype::F32), x);
    for (stride, cause) in [(1, "the stride of ids is 1"), (usize::MAX / 2, "larger than any memory")] {
        step.ids_stride = stride;
        // SAFETY: the step is refused before it is read.
        assert!(unsafe { experts.run(0, &step) }.unwrap_err().to_string().contains(cause));
    }
    assert_eq!(experts.report().unwrap().steps, 0);
}
