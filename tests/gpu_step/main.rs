//! The GPU cache, the handshake and the three GPU backends.

mod ahead;
mod backends;
mod commands;
mod engines;
mod ensure;
mod faults;
mod one_by_one;
mod rig;
mod serving;
mod split;
mod trace;
