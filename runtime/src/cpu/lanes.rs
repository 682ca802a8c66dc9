//! Runs a small batch with each task on a thread that is known beforehand, so that the thread can read the task's
//! weights into its own cache early: before the step if the expert was guessed, and else while the thread waits.
//!
//! Each expert has a *place*: the warmed ones in the order of their warming, then the others. A stage's tasks are
//! numbered through the places, and *lane* `l` has the numbers `l`, `l + threads`, and so on. A thread that has ended its
//! own lane takes from the others, so one that is late or absent holds nobody up.

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ftgen_core::os::memory::pull_into_cache;

use super::pool::{Padded, Worker};
use super::tasks::{Pieces, Stage, Task, Tasks};

const MOST_PLACES: usize = 40;
/// With so few cold experts, threads spend much of the step waiting. With more, the usual list is as quick.
const MOST_COLD: usize = 2;
/// What a thread reads between two looks at whether to stop: half a microsecond's worth.
const PULL_BYTES: usize = 4096;

/// A lane's next task in each stage.
#[derive(Default)]
pub struct Cursor(Padded<[AtomicUsize; 2]>);

pub struct Lanes<'a> {
    tasks: &'a Tasks<'a>,
    cursors: &'a [Cursor],
    /// The pass at each place. An expert that was warmed in vain has none.
    passes: [Option<usize>; MOST_PLACES],
    places: usize,
    claimed_inputs: Padded<AtomicUsize>,
    ready_inputs: Padded<AtomicUsize>,
    /// By place.
    ended_ups: [Padded<AtomicUsize>; MOST_PLACES],
}

/// Reads a thread's pieces of the experts that are expected, the likeliest first, until it is to stop.
pub fn warm(pieces: &Pieces, records: &[&[u8]], (thread, threads): (usize, usize), stop: &dyn Fn() -> bool) {
    for (place, record) in records.iter().enumerate() {
        for stage in Stage::ALL {
            let count = pieces.count(stage);
            for piece in (0..count).filter(|piece| (place * count + piece) % threads == lane_of(thread, threads)) {
                for bytes in record[pieces.bytes(stage, piece)].chunks(PULL_BYTES) {
                    if stop() {
                        return;
                    }
                    pull_into_cache(bytes);
                }
            }
        }
    }
}

/// The first lanes are the longest, and the first thread, the caller, has the most else to do.
fn lane_of(thread: usize, threads: usize) -> usize {
    threads - 1 - thread
}

impl<'a> Lanes<'a> {
    /// `None` for many experts of which none is warm. `warmed` has the addresses of the records that [`warm`] was last
    /// given, and there is a cursor for each thread.
    pub fn new(tasks: &'a Tasks<'a>, warmed: &[usize], cursors: &'a [Cursor]) -> Option<Self> {
        let (mut passes, mut places) = ([None; MOST_PLACES], warmed.len());
        for (number, pass) in tasks.batch.passes.iter().enumerate() {
            let own = warmed.iter().position(|&record| record == pass.record.addr());
            let place = own.filter(|&place| passes[place].is_none()).unwrap_or(places);
            *passes.get_mut(place)? = Some(number);
            places = places.max(place + 1);
        }
        if tasks.batch.passes.len() > MOST_COLD && passes[..warmed.len()].iter().all(Option::is_none) {
            return None;
        }
        for (lane, cursor) in cursors.iter().enumerate() {
            cursor.0.0.iter().for_each(|next| next.store(lane, Relaxed));
        }
        let (claimed_inputs, ready_inputs) = Default::default();
        let ended_ups = std::array::from_fn(|_| Padded::default());
        Some(Self { tasks, cursors, passes, places, claimed_inputs, ready_inputs, ended_ups })
    }

    /// Runs tasks until none is left to claim. A thread waits only for tasks that have been claimed.
    pub fn work(&self, worker: &Worker) {
        let (inputs, own) = (self.tasks.batch.inputs.len(), lane_of(worker.index(), self.cursors.len()));
        while let Some(input) = claim(&self.claimed_inputs.0, 1, inputs) {
            self.tasks.run(Task::Prepare { input }, std::ptr::null());
            self.ready_inputs.0.fetch_add(1, Release);
        }
        let mut announced = std::ptr::null();
        for stage in Stage::ALL {
            for (turn, lane) in (own..self.cursors.len()).chain(0..own).enumerate() {
                if turn == 1 {
                    // The other cursors then come from their cores all at once, rather than one after another.
                    black_box(self.cursors.iter().fold(0, |all, cursor| all | cursor.0.0[0].load(Relaxed)));
                }
                let (cursor, end) = (&self.cursors[lane].0.0[stage as usize], self.end(stage));
                while let Some(number) = claim(cursor, self.cursors.len(), end) {
                    self.run(worker, stage, number, &mut announced);
                }
            }
        }
    }

    fn end(&self, stage: Stage) -> usize {
        self.places * self.tasks.pieces.count(stage)
    }

    /// The pass and the piece of a task, if its place has a pass.
    fn task(&self, stage: Stage, number: usize) -> Option<(usize, usize)> {
        let count = self.tasks.pieces.count(stage);
        Some((self.passes[number / count]?, number % count))
    }

    /// The weights of a lane's tasks, from this number on.
    fn weights(&self, stage: Stage, first: usize) -> impl Iterator<Item = &[u8]> {
        let tasks =
            (first..self.end(stage)).step_by(self.cursors.len()).filter_map(move |number| self.task(stage, number));
        tasks.map(move |(pass, piece)| self.tasks.piece(stage, pass, piece))
    }

    /// `announced` is where this thread's last task was told that it would read next.
    fn run(&self, worker: &Worker, stage: Stage, number: usize, announced: &mut *const u8) {
        let Some((pass, piece)) = self.task(stage, number) else { return };
        let ended_ups = &self.ended_ups[number / self.tasks.pieces.count(stage)].0;
        let is_ready = || match stage {
            Stage::GateUp => self.ready_inputs.0.load(Acquire) == self.tasks.batch.inputs.len(),
            Stage::Down => ended_ups.load(Acquire) == self.tasks.pieces.count(Stage::GateUp),
        };
        let own = self.tasks.piece(stage, pass, piece).as_ptr();
        if own != *announced {
            self.tasks.begin_stream(own);
        }
        let coming = self.weights(stage, number).flat_map(|bytes| bytes.chunks(PULL_BYTES));
        coming.take_while(|_| !is_ready()).for_each(pull_into_cache);
        worker.wait_until(is_ready);
        let downs =
            self.weights(Stage::Down, lane_of(worker.index(), self.cursors.len())).filter(|_| stage == Stage::GateUp);
        *announced = self.weights(stage, number).chain(downs).nth(1).map_or(own, <[u8]>::as_ptr);
        self.tasks.run(Task::Project { stage, pass, piece }, *announced);
        if stage == Stage::GateUp {
            ended_ups.fetch_add(1, Release);
        }
    }
}

/// It looks first, so that a cursor that has run out stays shared among the cores.
fn claim(cursor: &AtomicUsize, step: usize, end: usize) -> Option<usize> {
    (cursor.load(Relaxed) < end).then(|| cursor.fetch_add(step, Relaxed)).filter(|&number| number < end)
}
