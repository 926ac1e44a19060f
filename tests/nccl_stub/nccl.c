/* NCCL, with the faults that a lost peer causes. Only an allgather of floats moves any data. */

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stub.h"

/* From nccl.h, which needs headers that no wheel has. */
typedef enum {
    ncclSuccess = 0,
    ncclInvalidArgument = 4,
    ncclRemoteError = 6,
    ncclInProgress = 7,
} ncclResult_t;
typedef struct ncclComm *ncclComm_t;
enum { ncclFloat32 = 7 };

volatile int stub_initialisation_hangs; /* for the communicators made from now on */
volatile int stub_launches_hang;        /* as when NCCL first connects to a peer that is dead */
volatile int stub_kernels_hang;         /* until their communicator is aborted */
volatile int stub_network_fails;        /* for the communicators that have a hung kernel */
volatile int stub_abort_ms;             /* how long an abort takes after stopping the kernels */
volatile int stub_communicators;        /* made and not aborted */
volatile int stub_communicator_device;  /* the newest one's */

struct ncclComm {
    volatile int initialising, launching, hung;
};

static ncclResult_t launch(ncclComm_t comm, void *stream) {
    if ((comm->launching = stub_launches_hang)) return ncclInProgress;
    if (stub_kernels_hang) {
        comm->hung = 1;
        stub_hold_stream(stream, &comm->hung);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm) {
    *comm = calloc(1, sizeof **comm);
    __sync_fetch_and_add(&stub_communicators, 1);
    stub_communicator_device = stub_device();
    return ((*comm)->initialising = stub_initialisation_hangs) ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    if (!comm) return ncclInvalidArgument; /* and, like NCCL, leaves `state` alone */
    if (comm->hung && stub_network_fails) *state = ncclRemoteError;
    else *state = comm->initialising || comm->launching ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) {
        comm->hung = 0;
        usleep(stub_abort_ms * 1000);
        __sync_fetch_and_sub(&stub_communicators, 1);
    }
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t comm) { return "stand-in"; }

ncclResult_t ncclAllReduce(
    const void *input, void *output, size_t count, int type, int op, ncclComm_t comm, void *stream) {
    return launch(comm, stream);
}

/* The answer of a non-blocking communicator outside a group. PyTorch can take it for an error. */
ncclResult_t ncclAlltoAll(void) { return ncclInProgress; }
ncclResult_t ncclGather(void) { return ncclInProgress; }

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, int type) {
    if (type == ncclFloat32) memmove(output, input, count * sizeof(float));
    return ncclSuccess;
}
