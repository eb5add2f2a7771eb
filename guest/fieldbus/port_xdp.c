/* AF_XDP on one queue. Frames bypass the network stack and the qdiscs; offloaded gates still apply to them. */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_link.h>
#include <linux/if_xdp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fieldbus/port.h"

/* The first RING_CAPACITY chunks receive and the second RING_CAPACITY send, so no ring can overflow. */
constexpr unsigned RING_CAPACITY = 256;
constexpr unsigned CHUNK_BYTES = 2048;
constexpr unsigned UMEM_BYTES = 2 * RING_CAPACITY * CHUNK_BYTES;

static bool receive_frame(struct port *port, struct frame *frame)
{
    struct xdp_ring *rx = &port->xdp.rx, *fill = &port->xdp.fill;
    uint32_t next = *rx->consumer, fill_index = *fill->producer;
    if (next == *rx->producer)
        return false;
    struct xdp_desc entry = ((struct xdp_desc *)rx->entries)[next % RING_CAPACITY];
    frame->size = entry.len < FRAME_CAPACITY ? entry.len : FRAME_CAPACITY;
    memcpy(frame->bytes, port->xdp.memory + entry.addr, frame->size);
    *rx->consumer = next + 1;
    ((uint64_t *)fill->entries)[fill_index % RING_CAPACITY] = entry.addr / CHUNK_BYTES * CHUNK_BYTES;
    *fill->producer = fill_index + 1;
    frame->timestamp = (struct timestamp){0};
    memcpy(&frame->timestamp.software_ns, frame->bytes + port_find_payload(frame) + TIMESTAMP_OFFSET,
           sizeof frame->timestamp.software_ns);
    return true;
}

static bool send_frame(struct port *port, const struct frame *frame, [[maybe_unused]] uint64_t launch_ns)
{
    struct xdp_ring *tx = &port->xdp.tx, *completion = &port->xdp.completion;
    uint32_t next = *tx->producer, completed = *completion->producer;
    *completion->consumer = completed;
    bool has_capacity = next - completed < RING_CAPACITY;
    if (has_capacity) {
        uint64_t address = (uint64_t)(RING_CAPACITY + next % RING_CAPACITY) * CHUNK_BYTES;
        memcpy(port->xdp.memory + address, frame->bytes, frame->size);
        ((struct xdp_desc *)tx->entries)[next % RING_CAPACITY] =
            (struct xdp_desc){.addr = address, .len = (uint32_t)frame->size};
        *tx->producer = next + 1;
    }
    /* After EAGAIN the frame stays in the ring, and is sent with the next one. */
    return (send(port->socket, nullptr, 0, MSG_DONTWAIT) >= 0 || errno == EAGAIN) && has_capacity;
}

[[nodiscard]] static int call_bpf(enum bpf_cmd command, const union bpf_attr *attributes)
{
    return (int)syscall(SYS_bpf, command, attributes, sizeof *attributes);
}

/* The kernel rejects a request unless the unused bytes of the union are zero. */
static union bpf_attr *clear_attributes(union bpf_attr *attributes)
{
    return memset(attributes, 0, sizeof *attributes);
}

/* The program timestamps each fieldbus frame and redirects it to its queue's socket. Other frames get XDP_PASS. */
[[nodiscard]] static int load_program(int map)
{
    enum { R0, R1, R2, R3, R4, CONTEXT = 6, TYPE = 7 };
#define MOVE(to, from) {BPF_ALU64 | BPF_MOV | BPF_X, to, from, 0, 0}
#define SET(to, value) {BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, value}
#define ADD(to, value) {BPF_ALU64 | BPF_ADD | BPF_K, to, 0, 0, value}
#define LOAD(size, to, from, offset) {BPF_LDX | BPF_MEM | size, to, from, offset, 0}
#define SKIP_UNLESS(reg, value, count) {BPF_JMP | BPF_JNE | BPF_K, reg, 0, count, value}
#define CALL(helper) {BPF_JMP | BPF_CALL, 0, 0, 0, helper}
#define EXIT {BPF_JMP | BPF_EXIT, 0, 0, 0, 0}
    const struct bpf_insn program[] = {
        MOVE(CONTEXT, R1),
        CALL(BPF_FUNC_ktime_get_ns),
        LOAD(BPF_W, R2, CONTEXT, offsetof(struct xdp_md, data)),
        LOAD(BPF_W, R3, CONTEXT, offsetof(struct xdp_md, data_end)),
        MOVE(R4, R2),
        ADD(R4, ETH_HLEN + 4 + TIMESTAMP_OFFSET + 8),
        {BPF_JMP | BPF_JGT | BPF_X, R4, R3, 12, 0}, /* too short: pass */
        LOAD(BPF_H, TYPE, R2, 12),
        SKIP_UNLESS(TYPE, htons(ETH_P_8021Q), 2),
        ADD(R2, 4),
        LOAD(BPF_H, TYPE, R2, 12),
        SKIP_UNLESS(TYPE, htons(BUS_ETHERTYPE), 7), /* other EtherType: pass */
        {BPF_STX | BPF_MEM | BPF_DW, R2, R0, ETH_HLEN + TIMESTAMP_OFFSET, 0},
        {BPF_LD | BPF_IMM | BPF_DW, R1, BPF_PSEUDO_MAP_FD, 0, map},
        {0},
        LOAD(BPF_W, R2, CONTEXT, offsetof(struct xdp_md, rx_queue_index)),
        SET(R3, XDP_PASS),
        CALL(BPF_FUNC_redirect_map),
        EXIT,
        SET(R0, XDP_PASS),
        EXIT,
    };
    union bpf_attr request;
    clear_attributes(&request)->prog_type = BPF_PROG_TYPE_XDP;
    request.insns = (uintptr_t)program;
    request.insn_cnt = sizeof program / sizeof *program;
    request.license = (uintptr_t)"Apache-2.0";
    return call_bpf(BPF_PROG_LOAD, &request);
}

/* A BPF link is released with its descriptor, so a killed agent leaves no program on the port. */
[[nodiscard]] static bool attach_program(struct port *port, uint32_t mode)
{
    union bpf_attr request;
    clear_attributes(&request)->link_create.prog_fd = (uint32_t)port->xdp.program;
    request.link_create.target_ifindex = (uint32_t)port->index;
    request.link_create.attach_type = BPF_XDP;
    request.link_create.flags = mode;
    return (port->xdp.link = call_bpf(BPF_LINK_CREATE, &request)) >= 0;
}

[[nodiscard]] static bool map_ring(struct port *port, struct xdp_ring *ring, const struct xdp_ring_offset *offsets,
                                   size_t entry_size, off_t page_offset)
{
    size_t size = offsets->desc + RING_CAPACITY * entry_size;
    char *mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, port->socket, page_offset);
    if (mapping != MAP_FAILED)
        *ring = (struct xdp_ring){(void *)(mapping + offsets->producer), (void *)(mapping + offsets->consumer),
                                  mapping + offsets->desc, mapping, size};
    return mapping != MAP_FAILED;
}

[[nodiscard]] static bool make_rings(struct port *port)
{
    void *memory = mmap(nullptr, UMEM_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    port->xdp.memory = memory;
    struct xdp_umem_reg area;
    memset(&area, 0, sizeof area);
    area.addr = (uintptr_t)memory;
    area.len = UMEM_BYTES;
    area.chunk_size = CHUNK_BYTES;
    if (setsockopt(port->socket, SOL_XDP, XDP_UMEM_REG, &area, sizeof area) != 0)
        return false;
    const int rings[] = {XDP_UMEM_FILL_RING, XDP_UMEM_COMPLETION_RING, XDP_RX_RING, XDP_TX_RING};
    for (size_t i = 0; i < sizeof rings / sizeof *rings; i++) {
        if (setsockopt(port->socket, SOL_XDP, rings[i], &(int){RING_CAPACITY}, sizeof(int)) != 0)
            return false;
    }
    struct xdp_mmap_offsets offsets;
    if (getsockopt(port->socket, SOL_XDP, XDP_MMAP_OFFSETS, &offsets, &(socklen_t){sizeof offsets}) != 0 ||
        !map_ring(port, &port->xdp.fill, &offsets.fr, sizeof(uint64_t), XDP_UMEM_PGOFF_FILL_RING) ||
        !map_ring(port, &port->xdp.completion, &offsets.cr, sizeof(uint64_t), XDP_UMEM_PGOFF_COMPLETION_RING) ||
        !map_ring(port, &port->xdp.rx, &offsets.rx, sizeof(struct xdp_desc), XDP_PGOFF_RX_RING) ||
        !map_ring(port, &port->xdp.tx, &offsets.tx, sizeof(struct xdp_desc), XDP_PGOFF_TX_RING))
        return false;
    for (uint32_t i = 0; i < RING_CAPACITY; i++)
        ((uint64_t *)port->xdp.fill.entries)[i] = (uint64_t)i * CHUNK_BYTES;
    *port->xdp.fill.producer = RING_CAPACITY;
    return true;
}

const char *port_xdp_open_socket(struct port *port, const struct bus_config *config)
{
    port->receive_frame = receive_frame;
    port->send_frame = send_frame;
    uint32_t queue = (uint32_t)config->queue;
    if ((port->socket = socket(AF_XDP, SOCK_RAW | SOCK_CLOEXEC, 0)) < 0 || !make_rings(port))
        return "open an AF_XDP socket for";
    union bpf_attr request;
    clear_attributes(&request)->map_type = BPF_MAP_TYPE_XSKMAP;
    request.key_size = request.value_size = sizeof queue;
    request.max_entries = queue + 1;
    if ((port->xdp.map = call_bpf(BPF_MAP_CREATE, &request)) < 0 ||
        (port->xdp.program = load_program(port->xdp.map)) < 0)
        return "load the XDP program for";
    port->native = attach_program(port, XDP_FLAGS_DRV_MODE);
    if (!port->native && !attach_program(port, XDP_FLAGS_SKB_MODE))
        return "attach the XDP program to";
    /* Without flags, the kernel selects zero-copy if the driver supports it, which requires native XDP. */
    struct sockaddr_xdp address = {.sxdp_family = AF_XDP,
                                   .sxdp_flags = port->native ? 0 : XDP_COPY,
                                   .sxdp_ifindex = (uint32_t)port->index,
                                   .sxdp_queue_id = queue};
    struct xdp_options options;
    if (bind(port->socket, (struct sockaddr *)&address, sizeof address) != 0 ||
        getsockopt(port->socket, SOL_XDP, XDP_OPTIONS, &options, &(socklen_t){sizeof options}) != 0)
        return "bind to the queue rtpart.bus_queue of";
    port->zero_copy = options.flags & XDP_OPTIONS_ZEROCOPY;
    clear_attributes(&request)->map_fd = (uint32_t)port->xdp.map;
    request.key = (uintptr_t)&queue;
    request.value = (uintptr_t)&port->socket;
    return call_bpf(BPF_MAP_UPDATE_ELEM, &request) == 0 ? nullptr : "redirect frames to the AF_XDP socket on";
}

void port_xdp_close_socket(struct port *port)
{
    const struct xdp_ring rings[] = {port->xdp.fill, port->xdp.completion, port->xdp.rx, port->xdp.tx};
    const int fds[] = {port->xdp.link, port->xdp.program, port->xdp.map, port->socket};
    for (size_t i = 0; i < 4; i++) {
        if (rings[i].mapping)
            munmap(rings[i].mapping, rings[i].mapping_size);
        if (fds[i] >= 0)
            close(fds[i]);
    }
    if (port->xdp.memory)
        munmap(port->xdp.memory, UMEM_BYTES);
}
