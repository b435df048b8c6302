//! The shim: what runs inside the program.
//!
//! One checkpoint, from end to end:
//!
//! 1. The program calls `cuInit`, which `start` exports. Until the driver is up, the shim does nothing.
//! 2. `start` makes the status page and the `control` socket. The `staged` engine starts the copy workers and the
//!    pool, and points libcuda's imports of `mmap`, `memcpy` and `munmap` at its hooks.
//! 3. A checkpoint is asked for, over the socket or by any other process through the driver.
//! 4. The driver's restore thread maps its staging buffer, and gets it from the pool in `memory`. It copies the GPU's
//!    bytes there 2 MiB at a time, and the copy workers share each copy.
//! 5. A restore copies them back and unmaps the buffer. The pool keeps the pages for the next cycle.
//!
//! The `direct` engine offloads the large allocations before step 4 and reloads them after step 5. The gate in
//! `intercept` holds the program's CUDA calls meanwhile.
//!
//! The layers, top first, are `start`, `control`, `direct`, `staged`, `memory` and `intercept`, and `sys`. Each
//! imports only from those after it.

mod control;
mod direct;
mod intercept;
mod memory;
mod staged;
mod start;
mod sys;
