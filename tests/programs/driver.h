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
int cuGetExportTable(const void **, const void *);
int cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxReset_v2(int);
int cuCtxCreate_v2(void **, unsigned, int);
int cuCtxDestroy_v2(void *);
int cuCtxEnablePeerAccess(void *, unsigned);
int cuCtxDisablePeerAccess(void *);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuCtxGetDevice(int *);
int cuStreamQuery(void *);
int cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAlloc_v2(u64 *, size_t);
int cuMemAllocHost_v2(void **, size_t);
int cuMemAllocManaged(u64 *, size_t, unsigned);
int cuMemFree_v2(u64);
int cuMemFreeAsync(u64, void *);
int cuMemGetAddressRange_v2(u64 *, size_t *, u64);
int cuMemGetHandleForAddressRange(int *, u64, size_t, int, u64);
int cuPointerGetAttribute(void *, int, u64);
int cuPointerGetAttributes(unsigned, int *, void **, u64);
int cuPointerSetAttribute(const void *, int, u64);
int cuMemcpyHtoD_v2(u64, const void *, size_t);
int cuMemcpyAsync(u64, u64, size_t, void *);
int cuMemcpyDtoH_v2(void *, u64, size_t);
int cuMemAddressReserve(u64 *, size_t, size_t, u64, u64);
int cuMemAddressFree(u64, size_t);
int cuMemImportFromShareableHandle(u64 *, void *, unsigned);
int cuMemCreate(u64 *, size_t, const int[8], u64);
int cuMemRetainAllocationHandle(u64 *, u64);
int cuMemSetAccess(u64, size_t, const int *, size_t);
int cuMemGetAccess(u64 *, const int[2], u64);
int cuMemGetAllocationPropertiesFromHandle(int[8], u64);
int cuMemExportToShareableHandle(int *, u64, int, u64);
int cuMemMap(u64, size_t, size_t, u64, u64);
int cuMemUnmap(u64, size_t);
int cuMemRelease(u64);
int cuMemPoolCreate(void **, const int[22]);
int cuMemAllocFromPoolAsync(u64 *, size_t, void *, void *);
int cuImportExternalMemory(u64 *, const void *);
int cuDestroyExternalMemory(u64);
int cuGraphicsGLRegisterBuffer(u64 *, unsigned, unsigned);
int cuGraphicsUnregisterResource(u64);
int cuMulticastCreate(u64 *, const void *);
int cuIpcGetMemHandle(IpcHandle *, u64);
int cuIpcOpenMemHandle_v2(u64 *, IpcHandle, unsigned);
int cuIpcCloseMemHandle(u64);
int cuIpcGetEventHandle(IpcHandle *, void *);
int cuIpcOpenEventHandle(void **, IpcHandle);
int cuEventCreate(void **, unsigned);
int cuEventRecord(void *, void *);
int cuEventDestroy_v2(void *);
int cuStreamWaitEvent(void *, void *, unsigned);
int cuStreamWaitValue64_v2(void *, u64, u64, unsigned);
int cuDeviceGetAttribute(int *, int, int);
int cuModuleLoadData(void **, const void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int cuStreamCreate(void **, unsigned);
int cuStreamSynchronize(void *);
int cuStreamBeginCapture_v2(void *, int);
int cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, u64);
int cuGraphLaunch(void *, void *);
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
