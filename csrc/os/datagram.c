#include "os/sockapi.h"

#include "os/datagram.h"

#include <string.h>

#include "os/fault.h"

#if defined(FP_LINUX) || defined(__FreeBSD__)
#define HAS_BATCHES 1
#endif

/* Winsock's SIO_UDP_CONNRESET and SIO_UDP_NETRESET. */
#define REPORT_PORT_UNREACHABLE 0x9800000C
#define REPORT_TIME_EXCEEDED 0x9800000F

static size_t buffer_size(fp_socket socket, int option) {
    int size = 0;
    socklen_t length = sizeof size;
    getsockopt((fp_os_socket)socket, SOL_SOCKET, option, (char *)&size, &length);
    return (size_t)size;
}

void fp_datagram_prepare(fp_socket socket) {
    /* macOS and the BSDs refuse a datagram that is larger than the send buffer, 9 KiB at first. */
    int size = 2 * FP_DATAGRAM_LIMIT;
    if (buffer_size(socket, SO_SNDBUF) < FP_DATAGRAM_LIMIT)
        setsockopt((fp_os_socket)socket, SOL_SOCKET, SO_SNDBUF, (const char *)&size, sizeof size);
#ifdef FP_WINDOWS
    BOOL off = FALSE;
    DWORD unused;
    WSAIoctl((SOCKET)socket, REPORT_PORT_UNREACHABLE, &off, sizeof off, NULL, 0, &unused, NULL,
             NULL);
    WSAIoctl((SOCKET)socket, REPORT_TIME_EXCEEDED, &off, sizeof off, NULL, 0, &unused, NULL, NULL);
#endif
}

size_t fp_datagram_capacity(fp_socket socket) { return buffer_size(socket, SO_RCVBUF); }

static socklen_t spell(const fp_peer *peer, struct sockaddr_storage *address) {
    if (peer->version == 4) {
        struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(peer->port)};
        memcpy(&v4.sin_addr, peer->address, 4);
        memcpy(address, &v4, sizeof v4);
        return sizeof v4;
    }
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6,
                              .sin6_port = htons(peer->port),
                              .sin6_flowinfo = htonl(peer->flow)};
    v6.sin6_scope_id = peer->scope;
    memcpy(&v6.sin6_addr, peer->address, 16);
    memcpy(address, &v6, sizeof v6);
    return sizeof v6;
}

/* These two return how many they moved, or -1 with the system's error set. */
#ifdef HAS_BATCHES

typedef struct {
    struct mmsghdr headers[FP_DATAGRAM_BATCH];
    struct iovec spans[FP_DATAGRAM_BATCH];
    struct sockaddr_storage names[FP_DATAGRAM_BATCH];
} batch;

static void fill(batch *all, size_t i, char *data, size_t size, socklen_t name_size) {
    all->spans[i] = (struct iovec){.iov_base = data, .iov_len = size};
    all->headers[i] = (struct mmsghdr){.msg_hdr = {.msg_name = &all->names[i],
                                                   .msg_namelen = name_size,
                                                   .msg_iov = &all->spans[i],
                                                   .msg_iovlen = 1}};
}

static int receive_some(fp_socket socket, fp_datagram *items, size_t count, size_t room) {
    batch all;
    for (size_t i = 0; i < count; i++)
        fill(&all, i, items[i].data, room, sizeof all.names[i]);
    int found = (int)recvmmsg((int)socket, all.headers, (unsigned)count, MSG_DONTWAIT, NULL);
    for (int i = 0; i < found; i++) {
        items[i].size = (size_t)all.headers[i].msg_len;
        items[i].error = all.headers[i].msg_hdr.msg_flags & MSG_TRUNC ? FP_TOO_LARGE : FP_OK;
        fp_os_describe(&all.names[i], &items[i].peer);
    }
    return found;
}

static int send_some(fp_socket socket, const fp_datagram *items, size_t count) {
    batch all;
    for (size_t i = 0; i < count; i++)
        fill(&all, i, items[i].data, items[i].size, spell(&items[i].peer, &all.names[i]));
    return (int)sendmmsg((int)socket, all.headers, (unsigned)count, MSG_DONTWAIT);
}

#else

static bool receive_one(fp_socket socket, fp_datagram *item, size_t room) {
    struct sockaddr_storage name = {0};
#ifdef FP_WINDOWS
    int length = sizeof name;
    int size =
        recvfrom((SOCKET)socket, item->data, (int)room, 0, (struct sockaddr *)&name, &length);
    /* Winsock calls a datagram that did not fit an error, although it fills the buffer. */
    bool cut = size < 0 && fp_os_error() == WSAEMSGSIZE;
#else
    struct iovec span = {.iov_base = item->data, .iov_len = room};
    struct msghdr header = {
        .msg_name = &name, .msg_namelen = sizeof name, .msg_iov = &span, .msg_iovlen = 1};
    ptrdiff_t size = recvmsg((int)socket, &header, 0);
    bool cut = size >= 0 && header.msg_flags & MSG_TRUNC;
#endif
    item->size = cut ? room : (size_t)size;
    item->error = cut ? FP_TOO_LARGE : FP_OK;
    fp_os_describe(&name, &item->peer);
    return size >= 0 || cut;
}

static int receive_some(fp_socket socket, fp_datagram *items, size_t count, size_t room) {
    int found = 0;
    while ((size_t)found < count && receive_one(socket, &items[found], room))
        found++;
    return found ? found : -1;
}

static int send_some(fp_socket socket, const fp_datagram *items, size_t count) {
    (void)count;
    struct sockaddr_storage name;
    socklen_t length = spell(&items->peer, &name);
    ptrdiff_t size = sendto((fp_os_socket)socket, items->data, (fp_os_size)items->size, 0,
                            (struct sockaddr *)&name, length);
    return size < 0 ? -1 : 1;
}

#endif

/* An ICMP message about something sent earlier, which says nothing of this socket. */
static bool is_old_news(int code) {
    return code == FP_E(CONNRESET) || code == FP_E(CONNREFUSED) || code == FP_E(NETRESET) ||
           code == FP_E(HOSTUNREACH) || code == FP_E(NETUNREACH);
}

int fp_datagram_receive(fp_socket socket, fp_datagram *items, size_t count, size_t room,
                        size_t *done) {
    int fault = FP_FAULT(FP_AT_RECEIVE);
    int found = fault > 0 ? -1 : receive_some(socket, items, fault ? 1 : count, room);
    *done = found < 0 ? 0 : (size_t)found;
    if (found >= 0)
        return FP_OK;
    int code = fault > 0 ? fault : fp_os_error();
    return is_old_news(code) ? FP_AGAIN : fp_os_classify(code);
}

int fp_datagram_send(fp_socket socket, const fp_datagram *items, size_t count, size_t *done) {
    int fault = FP_FAULT(FP_AT_SEND);
    *done = 0;
    if (items->size >= FP_DATAGRAM_LIMIT) /* and Winsock's int may not hold it */
        return FP_E(MSGSIZE);
    int sent = fault > 0 ? -1 : send_some(socket, items, fault ? 1 : count);
    if (sent < 0)
        return fp_os_classify_send(fp_os_classify(fault > 0 ? fault : fp_os_error()));
    *done = (size_t)sent;
    return FP_OK;
}
