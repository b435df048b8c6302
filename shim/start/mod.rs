//! Every symbol that the shim exports, and the start-up that they lead to.
//!
//! The exports can run before any constructor of ours. So they pass the lower layers what those need as arguments
//! or constants, and nothing is registered at load.

mod calls;
mod dlsym;
mod library_init;
mod lifecycle;
mod plugins;
