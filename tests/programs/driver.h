// The few driver declarations that the test programs need, so that building them needs no CUDA toolkit.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint64_t u64;
typedef struct { char bytes[64]; } IpcHandle;

int cuInit(unsigned);
int cuGetProcAddress(const char *, void **, int, u64);
int cuGetProcAddress_v2(const char *, void **, int, u64, int *);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAlloc_v2(u64 *, size_t);
int cuMemAllocHost_v2(void **, size_t);
int cuMemAllocManaged(u64 *, size_t, unsigned);
int cuMemFree_v2(u64);
int cuMemcpyDtoH_v2(void *, u64, size_t);
int cuMemAddressReserve(u64 *, size_t, size_t, u64, u64);
int cuMemAddressFree(u64, size_t);
int cuMemImportFromShareableHandle(u64 *, void *, unsigned);
int cuMemMap(u64, size_t, size_t, u64, u64);
int cuMemUnmap(u64, size_t);
int cuMemRelease(u64);
int cuMulticastCreate(u64 *, const void *);
int cuIpcGetMemHandle(IpcHandle *, u64);
int cuIpcOpenMemHandle_v2(u64 *, IpcHandle, unsigned);
int cuIpcCloseMemHandle(u64);
int cuModuleLoadData(void **, const void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int cuCheckpointProcessLock(int, void *);
int cuCheckpointProcessCheckpoint(int, void *);
int cuCheckpointProcessRestore(int, void *);
int cuCheckpointProcessUnlock(int, void *);
int cuCheckpointProcessGetState(int, int *);
int cuCheckpointProcessGetRestoreThreadId(int, int *);

#define MUST(call)                                          \
    do {                                                    \
        int code = (call);                                  \
        if (code) {                                         \
            printf("%s failed with %d\n", #call, code);     \
            exit(1);                                        \
        }                                                   \
    } while (0)
