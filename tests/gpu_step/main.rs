//! The GPU cache, the handshake and the three GPU backends.

mod backends;
mod ensure;
mod faults;
mod rig;
mod serving;
