// A library that calls the driver as it is loaded, and so waits at the gate with the loader's lock held.
#include "driver.h"

__attribute__((constructor)) static void call_the_driver(void) {
    cuCtxSynchronize();
}
