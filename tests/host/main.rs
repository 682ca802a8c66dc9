//! What CPU kernels stand on: LLVM, the loader, tiers, the pool and its placement, the profile.

mod commands;
mod loading;
mod placement;
mod pool;
mod profile;
mod tiers;
