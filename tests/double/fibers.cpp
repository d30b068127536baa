#include "fibers.h"

#include <ucontext.h>

#include <cassert>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

Coordinates threadIdx, blockIdx, blockDim;

namespace {

struct Copy { void* to; const void* from; };

struct Fiber {
    ucontext_t context;
    bool finished;
    unsigned exchanges;
    std::deque<std::vector<Copy>> copies;  // the last group is still open
    alignas(16) char stack[1 << 16];
};

struct Barrier { unsigned arrived, generation; int all = 1, result; };

Fiber fibers[1024];
ucontext_t scheduler;
Barrier block_barrier, warp_barriers[32];
alignas(16) char mailboxes[32][2][32 * 32], shared[1 << 17];
unsigned current, thread_count, shared_size;
bool progress;
void (*body)(void**);
void** arguments;

int wait_at(Barrier& barrier, unsigned count, int condition) {
    const unsigned generation = barrier.generation;
    progress = true;
    barrier.all &= condition != 0;
    if (++barrier.arrived == count) barrier = {0, generation + 1, 1, barrier.all};
    while (barrier.generation == generation) swapcontext(&fibers[current].context, &scheduler);
    return barrier.result;
}

void run_fiber() {
    body(arguments);
    fibers[current].finished = progress = true;
}

// False if some threads wait at a barrier that the others never reach.
bool run_block() {
    std::memset(shared, 0xff, shared_size);
    block_barrier = {};
    for (Barrier& barrier : warp_barriers) barrier = {};
    for (unsigned n = 0; n < thread_count; ++n) {
        Fiber& fiber = fibers[n];
        if (!fiber.context.uc_link) getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, run_fiber, 0);
        fiber.finished = false;
        fiber.exchanges = 0;
        fiber.copies.assign(1, {});
    }
    for (bool waiting = progress = true; waiting;) {
        if (!progress) return false;
        waiting = progress = false;
        for (current = 0; current < thread_count; ++current) {
            if (fibers[current].finished) continue;
            threadIdx = {current % blockDim.x, current / blockDim.x};
            swapcontext(&scheduler, &fibers[current].context);
            waiting |= !fibers[current].finished;
        }
    }
    return true;
}

}  // namespace

int lane_id() { return current % 32; }

int __syncthreads_and(int condition) { return wait_at(block_barrier, thread_count, condition); }

// Two mailboxes take turns, so a lane that runs ahead overwrites nothing that is still being read.
const void* exchange(const void* mine, unsigned long size) {
    char* mailbox = mailboxes[current / 32][fibers[current].exchanges++ % 2];
    std::memcpy(mailbox + lane_id() * size, mine, size);
    wait_at(warp_barriers[current / 32], 32, 1);
    return mailbox;
}

void* shared_memory(unsigned long size) {
    assert(size <= shared_size);
    return shared;
}

// A copy spoils its target at once and arrives as late as it may, which shows up a missing wait.
void copy_async(void* to, const void* from, bool present) {
    assert((uintptr_t(to) | uintptr_t(from)) % 16 == 0);
    assert(static_cast<char*>(to) + 16 <= shared + shared_size);
    std::memset(to, 0xff, 16);
    fibers[current].copies.back().push_back({to, present ? from : nullptr});
}

void close_copy_group() { fibers[current].copies.emplace_back(); }

void complete_copies(unsigned long groups_left) {
    for (auto& groups = fibers[current].copies; groups.size() > groups_left + 1; groups.pop_front())
        for (const Copy& copy : groups.front())
            copy.from ? std::memcpy(copy.to, copy.from, 16) : std::memset(copy.to, 0, 16);
}

extern "C" bool launch(void (*kernel)(void**), void** pointers, unsigned blocks, unsigned x, unsigned y, unsigned bytes) {
    body = kernel, arguments = pointers, blockDim = {x, y}, thread_count = x * y, shared_size = bytes;
    // Last to first, since nothing may depend on the order of blocks.
    for (blockIdx.x = blocks; blockIdx.x--;)
        if (!run_block()) return false;
    return true;
}
