//! What executors rely on, from every driver.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ftgen_runtime::gpu::driver::{Device, DriverError, Launch, Transfer, Until};
use ftgen_testkit::gpu::{Card, on_cards};

use crate::prelude::probe;

/// Captures "wait for the host, add its words, answer" and replays it with new words. Returns the sums.
pub fn replay_handshake(device: &Device) -> Result<Vec<u32>, DriverError> {
    let (add_to, stream) = (probe(device, "add_to"), device.stream()?);
    let (gate, answer, words, sums) = (device.signal()?, device.signal()?, device.pinned(128)?, device.zeroed(128)?);
    // SAFETY: the buffers outlive the replays.
    let graph = stream.capture(|| unsafe {
        assert!(stream.is_capturing()?);
        stream.wait_value(gate.ptr(), Until::AtLeast(1))?;
        stream.launch(&add_to, Launch::new(1, 32), &[words.ptr(), sums.ptr()])?;
        stream.launch(&add_to, Launch::new(1, 32).dependent(true), &[words.ptr(), sums.ptr()])?;
        stream.write_value(answer.ptr(), 1)
    })?;
    assert!(!stream.is_capturing()?);
    let round = |value| {
        gate.word(0).store(0, SeqCst);
        // SAFETY: as above.
        unsafe { stream.replay(&graph) }?;
        std::thread::sleep(Duration::from_millis(5));
        let held = !stream.is_idle()? && answer.word(0).load(SeqCst) == 0;
        words.word(0).store(value, SeqCst);
        gate.word(0).store(1, SeqCst);
        stream.synchronize()?;
        assert!(held && answer.word(0).swap(0, SeqCst) == 1);
        Ok(sums.read()?[0])
    };
    [1, 10, 100].into_iter().map(round).collect()
}

/// Moves registered memory through two streams, by copies and by a kernel.
pub fn check_copies(device: &Device) {
    let source: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let (add_to, [first, second]) = (probe(device, "add_to"), [(); 2].map(|()| device.stream().unwrap()));
    let (staged, output, event) =
        (device.allocate(256).unwrap(), device.allocate(384).unwrap(), device.event().unwrap());
    // SAFETY: `source` and the buffers outlive the registration and the timing, which waits.
    let time = unsafe {
        let pinned = device.register(&source).unwrap();
        first.copy(Transfer::ToDevice { to: staged.ptr(), from: source.as_ptr() }, 256).unwrap();
        first.record(&event).unwrap();
        second.time(|| {
            second.wait(&event)?;
            second.copy(Transfer::OnDevice { to: output.ptr(), from: staged.ptr() }, 256)?;
            second.fill(output.at(256), 1, 128)?;
            second.launch(&add_to, Launch::new(1, 32), &[pinned.ptr(), output.at(256)])?;
            second.launch(&add_to, Launch::new(0, 32), &[0u64; 2])
        })
    };
    assert!(time.unwrap() > Duration::ZERO);
    assert_eq!(output.read::<u8>().unwrap(), (0..=255).chain(1..=128).collect::<Vec<u8>>());
    assert!(add_to.occupancy(32, 0).unwrap() > 0 && device.free_bytes().unwrap() <= device.info().memory_bytes);
}

on_cards! {
    fn a_graph_waits_for_the_host_in_every_replay(card: &Card) {
        assert_eq!(replay_handshake(card.device()).unwrap(), [2, 22, 222]);
    }

    fn copies_fills_and_events_keep_their_order(card: &Card) {
        check_copies(card.device());
    }

    fn blocks_can_wait_for_each_other_and_the_host(card: &Card) {
        let device = card.device();
        let (relay, stream) = (probe(device, "relay"), device.stream().unwrap());
        let (start, flags) = (device.pinned(4).unwrap(), device.pinned(8).unwrap());
        // SAFETY: the buffers outlive the wait.
        unsafe { stream.launch(&relay, Launch::new(2, 32), &[start.ptr(), flags.ptr()]) }.unwrap();
        start.word(0).store(5, SeqCst);
        stream.synchronize().unwrap();
        assert_eq!(flags.read::<u32>().unwrap(), [7, 6]);
    }

    fn refusals_name_their_cause_and_leave_the_card_usable(card: &Card) {
        let device = card.device();
        let (add_to, stream) = (probe(device, "add_to"), device.stream().unwrap());
        // SAFETY: the launch is refused.
        let refusal = unsafe { stream.launch(&add_to, Launch::new(1, 2048), &[0u64; 2]) }.unwrap_err();
        assert!(refusal.to_string().starts_with("launching add_to: "), "{refusal}");
        let refusal = device.allocate(1 << 50).err().unwrap().to_string();
        assert!(refusal.contains("1125899906842624 bytes") && refusal.contains("out of memory"), "{refusal}");
        assert!(stream.capture(|| Err(DriverError::new("the caller", "gives up"))).is_err());
        assert!(!stream.is_capturing().unwrap());
        assert_eq!(device.upload(&[7u32]).unwrap().read::<u32>().unwrap(), [7]);
        assert!(device.zeroed(0).unwrap().read::<u8>().unwrap().is_empty());
    }
}
