/* The symbols of libcuda that vLLM's extensions and the CUDA runtime look up when they load.
 *
 * With STUB_HAS_CONTEXT set, it also keeps the books of virtual memory, by the rules on the
 * driver API's page "Virtual Memory Management". No address that it hands out can be read.
 */

#include <stdint.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100 };
enum { DRIVER_VERSION = 13000, GRANULE = 2 << 20, MAX_RANGES = 1 << 16 };

typedef struct {
    uint64_t start, size;
    int is_accessible;
} Range;

static Range reservations[MAX_RANGES], mappings[MAX_RANGES];
static uint64_t handle_sizes[MAX_RANGES];
static int reservation_count, mapping_count, handle_count = 1;
static uint64_t next_address = 0x600000000000, physical_bytes;

static int context_status(void) { return getenv("STUB_HAS_CONTEXT") ? SUCCESS : NO_DEVICE; }
static int is_granules(uint64_t size) { return size && size % GRANULE == 0; }

static Range *holder(Range *ranges, int count, uint64_t address) {
    for (Range *range = ranges; range < ranges + count; range++)
        if (range->start <= address && address < range->start + range->size) return range;
    return NULL;
}

static int overlaps_a_mapping(uint64_t start, uint64_t size) {
    for (Range *range = mappings; range < mappings + mapping_count; range++)
        if (range->start < start + size && start < range->start + range->size) return 1;
    return 0;
}

int cuInit(void) { return context_status(); }
int cuGetProcAddress_v2(void) { return NO_DEVICE; }
int cuPointerGetAttribute(void) { return NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return NO_DEVICE; }
int cuCtxGetCurrent(void) { return context_status(); }
int cuCtxGetDevice(void) { return context_status(); }
int cuCtxSetCurrent(void) { return context_status(); }
int cuDevicePrimaryCtxRetain(void) { return context_status(); }
int cuDeviceGetAttribute(void) { return NO_DEVICE; }
int cuGetErrorString(void) { return NO_DEVICE; }
int cuMemExportToShareableHandle(void) { return NO_DEVICE; }
int cuMemImportFromShareableHandle(void) { return NO_DEVICE; }

int cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *granularity) {
    *granularity = GRANULE;
    return context_status();
}

int cuMemAddressReserve(uint64_t *start, size_t size) {
    if (context_status()) return context_status();
    if (!is_granules(size)) return INVALID_VALUE;
    if (reservation_count == MAX_RANGES) return OUT_OF_MEMORY;
    *start = next_address;
    reservations[reservation_count++] = (Range){*start, size, 0};
    next_address += size + GRANULE;
    return SUCCESS;
}

int cuMemAddressFree(uint64_t start, size_t size) {
    Range *range = holder(reservations, reservation_count, start);
    if (!range || range->start != start || range->size != size) return INVALID_VALUE;
    if (overlaps_a_mapping(start, size)) return INVALID_VALUE;
    *range = reservations[--reservation_count];
    return SUCCESS;
}

int cuMemCreate(uint64_t *handle, size_t size) {
    if (context_status()) return context_status();
    if (!is_granules(size)) return INVALID_VALUE;
    if (handle_count == MAX_RANGES) return OUT_OF_MEMORY;
    *handle = handle_count++;
    handle_sizes[*handle] = size;
    physical_bytes += size;
    return SUCCESS;
}

int cuMemRelease(uint64_t handle) {
    if (handle >= MAX_RANGES || !handle_sizes[handle]) return INVALID_VALUE;
    physical_bytes -= handle_sizes[handle];
    handle_sizes[handle] = 0;
    return SUCCESS;
}

int cuMemMap(uint64_t start, size_t size, size_t offset, uint64_t handle) {
    Range *range = holder(reservations, reservation_count, start);
    if (!range || start + size > range->start + range->size) return INVALID_VALUE;
    if (offset || start % GRANULE || !is_granules(size)) return INVALID_VALUE;
    if (handle >= MAX_RANGES || size > handle_sizes[handle]) return INVALID_VALUE;
    if (overlaps_a_mapping(start, size)) return INVALID_VALUE;
    if (mapping_count == MAX_RANGES) return OUT_OF_MEMORY;
    mappings[mapping_count++] = (Range){start, size, 0};
    return SUCCESS;
}

int cuMemUnmap(uint64_t start, size_t size) {
    Range *range = holder(mappings, mapping_count, start);
    if (!range || range->start != start || range->size != size) return INVALID_VALUE;
    *range = mappings[--mapping_count];
    return SUCCESS;
}

int cuMemSetAccess(uint64_t start, size_t size) {
    for (uint64_t address = start; address < start + size;) {
        Range *range = holder(mappings, mapping_count, address);
        if (!range) return INVALID_VALUE;
        range->is_accessible = 1;
        address = range->start + range->size;
    }
    return SUCCESS;
}

/* These two are not the driver's. */
uint64_t stubPhysicalBytes(void) { return physical_bytes; }

int stubIsAccessible(uint64_t start, uint64_t size) {
    for (uint64_t address = start; address < start + size;) {
        Range *range = holder(mappings, mapping_count, address);
        if (!range || !range->is_accessible) return 0;
        address = range->start + range->size;
    }
    return 1;
}
