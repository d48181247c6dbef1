/* A fake libnvidia-ml.so.1, reconstructed from NVML's header and pynvml: not from a device.
 * With -DOLD_DRIVER it lacks the newer entry points. */
#define SCENARIO_VARIABLE "FAKE_NVML"
#include "scenario.h"
#include <poll.h>
#include <sys/inotify.h>

typedef const char *Gpu;
typedef unsigned long long u64;
enum { UNINITIALIZED = 1, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };

static int opened, blind;

#define ENTER(scope) \
    do { int code = enter(scope, __func__); if (code || !opened) return code ?: UNINITIALIZED; } while (0)
#define NUMBER(function, type, key) \
    int nvmlDevice##function(Gpu gpu, type *out) { ENTER(gpu); return ANSWER(gpu, key, out); }
#define STRING(function, key) \
    int nvmlDevice##function(Gpu gpu, char *out, unsigned size) \
    { ENTER(gpu); return text(gpu, key, out, size) ? 0 : UNSUPPORTED; }

static const char *numbered(char *key, const char *name, unsigned n) {
    sprintf(key, "%s%u", name, n);
    return key;
}

int nvmlInitWithFlags(unsigned flags) {
    int code = enter(NULL, __func__);
    usleep(number_or("library", "init_us", 0));
    /* The real library talks to the driver through this file, and says "Driver Not Loaded" without it. */
    char control[200];
    if (!code && text("library", "control_file", control, sizeof control) && close(open(control, O_RDWR))) code = 9;
    if (!code) opened++, journal("init", flags & 2 ? "no-attach" : "attach");
    /* As DCGM's source says of all but the latest drivers. */
    blind = flags & 2 && !number_or("library", "lists_unattached", 0);
    return code;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) {
    if (!opened) return UNINITIALIZED;
    opened--, journal("shutdown", "");
    return 0;
}
const char *nvmlErrorString(int code) { return code ? "Unknown Error" : "Success"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(NULL);
    return text("library", "driver", out, size) ? 0 : UNSUPPORTED;
}
int nvmlSystemGetNVMLVersion(char *out, unsigned size) {
    return text("library", "driver", out, size) ? 0 : UNSUPPORTED;
}
int nvmlSystemGetCudaDriverVersion(int *out) { ENTER(NULL); return ANSWER("library", "cuda", out); }

int nvmlDeviceGetCount_v2(unsigned *out) {
    Gpu all[MAX_DEVICES];
    ENTER(NULL);
    *out = blind ? 0 : number_or("library", "claimed_count", devices("devices", all));
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *out) {
    Gpu all[MAX_DEVICES];
    reload();
    if (index >= devices("devices", all)) return INVALID;
    if (number_or(all[index], "traced", 0)) journal("attach", all[index]);
    ENTER(all[index]);
    *out = all[index];
    return 0;
}
int nvmlDeviceGetIndex(Gpu gpu, unsigned *out) {
    Gpu all[MAX_DEVICES];
    ENTER(gpu);
    for (unsigned index = devices("devices", all); index--;)
        if (all[index] == gpu) return *out = index, 0;
    return INVALID;
}

STRING(GetName, "name")
STRING(GetUUID, "uuid")
STRING(GetSerial, "serial")
STRING(GetBoardPartNumber, "part_number")
STRING(GetVbiosVersion, "vbios")
STRING(GetInforomImageVersion, "inforom")
int nvmlDeviceGetEncoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { ENTER(gpu); return *period = 167000, ANSWER(gpu, "encoder", out); }
int nvmlDeviceGetDecoderUtilization(Gpu gpu, unsigned *out, unsigned *period) { ENTER(gpu); return *period = 167000, ANSWER(gpu, "decoder", out); }
NUMBER(GetPersistenceMode, unsigned, "persistence")
NUMBER(GetVirtualizationMode, unsigned, "virtualization")
NUMBER(GetComputeMode, unsigned, "compute_mode")
NUMBER(GetFanSpeed, unsigned, "fan")
int nvmlDeviceGetPcieThroughput(Gpu gpu, unsigned counter, unsigned *out) { ENTER(gpu); return ANSWER(gpu, "pcie_kilobytes", out); }
NUMBER(GetMinorNumber, unsigned, "minor")
NUMBER(GetPowerUsage, unsigned, "power_mw")
NUMBER(GetEnforcedPowerLimit, unsigned, "power_limit_mw")
NUMBER(GetPowerManagementLimit, unsigned, "power_limit_mw")
NUMBER(GetTotalEnergyConsumption, u64, "energy_mj")
NUMBER(GetCurrentClocksThrottleReasons, u64, "throttle")
NUMBER(GetCurrPcieLinkWidth, unsigned, "width")
NUMBER(GetMaxPcieLinkWidth, unsigned, "max_width")
NUMBER(GetCurrPcieLinkGeneration, unsigned, "generation")
NUMBER(GetMaxPcieLinkGeneration, unsigned, "max_generation")
NUMBER(GetRetiredPagesPendingStatus, unsigned, "retirement_pending")
NUMBER(GetMaxMigDeviceCount, unsigned, "mig_slots")
NUMBER(GetGpuInstanceId, unsigned, "gi")
NUMBER(GetComputeInstanceId, unsigned, "ci")
NUMBER(GetSupportedEventTypes, u64, "event_types")

static int pci_info(Gpu gpu, const char *key, PciInfo *out) {
    memset(out, 0, sizeof *out);
    return text(gpu, key, out->bus_id, sizeof out->bus_id) ? 0 : UNSUPPORTED;
}
int nvmlDeviceGetPciInfo_v3(Gpu gpu, PciInfo *out) { ENTER(gpu); return pci_info(gpu, "bus_id", out); }
int nvmlDeviceGetCudaComputeCapability(Gpu gpu, int *major, int *minor) {
    ENTER(gpu);
    *minor = number_or(gpu, "capability_minor", 0);
    return ANSWER(gpu, "capability_major", major);
}
int nvmlDeviceGetMemoryInfo(Gpu gpu, struct { u64 total, free, used; } *out) {
    ENTER(gpu);
    if (!number(gpu, "memory", &out->total)) return UNSUPPORTED;
    out->used = number_or(gpu, "used", 0) + number_or(gpu, "reserved", 0);
    out->free = out->total - out->used;
    return 0;
}
int nvmlDeviceGetUtilizationRates(Gpu gpu, struct { unsigned gpu, memory; } *out) {
    ENTER(gpu);
    out->memory = number_or(gpu, "memory_load", 0);
    return ANSWER(gpu, "load", &out->gpu);
}
int nvmlDeviceGetTemperature(Gpu gpu, unsigned sensor, unsigned *out) {
    ENTER(gpu);
    return sensor ? INVALID : ANSWER(gpu, "temperature", out);
}
int nvmlDeviceGetClockInfo(Gpu gpu, unsigned type, unsigned *out) {
    char key[32];
    ENTER(gpu);
    return ANSWER(gpu, numbered(key, "clock", type), out);
}
int nvmlDeviceGetMaxClockInfo(Gpu gpu, unsigned type, unsigned *out) {
    char key[32];
    ENTER(gpu);
    return ANSWER(gpu, numbered(key, "max_clock", type), out);
}
NUMBER(GetPowerManagementDefaultLimit, unsigned, "default_limit_mw")
int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned kind, unsigned counter, u64 *out) {
    ENTER(gpu);
    if (number_or(gpu, "ecc_off", 0)) return UNSUPPORTED;
    if (counter) return ANSWER(gpu, kind ? "lifetime_uncorrected" : "lifetime_corrected", out);
    return ANSWER(gpu, kind ? "ecc_uncorrected" : "ecc_corrected", out);
}
int nvmlDeviceGetEccMode(Gpu gpu, unsigned *current, unsigned *pending) {
    ENTER(gpu);
    return *pending = number_or(gpu, "ecc_mode", 0), ANSWER(gpu, "ecc_mode", current);
}
static int link_state(Gpu gpu, unsigned link, unsigned *out) {
    if (link >= number_or(gpu, "field91", 0) || number_or(gpu, "links_absent", 0) >> link & 1) return UNSUPPORTED;
    return *out = !(number_or(gpu, "links_down", 0) >> link & 1), 0;
}
int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *out) { ENTER(gpu); return link_state(gpu, link, out); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, PciInfo *out) {
    ENTER(gpu);
    return pci_info(gpu, "peer", out);
}

typedef struct {
    unsigned code, state; char info[128], product[128]; unsigned enabled;
    struct { unsigned year; unsigned short rest[5]; unsigned char status; } expiry;
} Feature;
int nvmlDeviceGetGridLicensableFeatures_v4(Gpu gpu, struct { int supported; unsigned count; Feature features[3]; } *out) {
    ENTER(gpu);
    memset(out, 0, sizeof *out);
    /* The first feature is one that is not in use. */
    if (!ANSWER(gpu, "licensed", &out->features[1].state)) out->supported = out->features[1].enabled = 1, out->count = 2;
    return 0;
}

typedef struct { unsigned pid; u64 memory; unsigned gi, ci; } Process;
static int list_processes(Gpu gpu, const char *key, unsigned *size, Process *out) {
    char list[16384] = "";
    unsigned count = 0, room = *size;
    text(gpu, key, list, sizeof list);
    for (char *rest = list, *item; (item = strsep(&rest, ",")) && *item; count++)
        if (count < room) {
            out[count] = (Process){.gi = ~0u, .ci = ~0u};
            sscanf(item, "%u:%llu", &out[count].pid, &out[count].memory);
        }
    *size = count;
    return count > room ? TOO_SMALL : 0;
}
#define PROCESSES(function, key) \
    int nvmlDevice##function(Gpu gpu, unsigned *size, Process *out) { ENTER(gpu); return list_processes(gpu, key, size, out); }
PROCESSES(GetComputeRunningProcesses_v2, "processes")
PROCESSES(GetGraphicsRunningProcesses_v2, "graphics_processes")
PROCESSES(GetMPSComputeRunningProcesses_v2, "mps_processes")

/* Events are lines of `<scenario>.events`. A set sees only those written after their GPU was registered. */
typedef struct { FILE *lines; int changes; Gpu gpus[MAX_DEVICES]; u64 masks[MAX_DEVICES]; long since[MAX_DEVICES]; atomic_int size; } Set;
typedef struct { Gpu gpu; u64 type, data; unsigned gi, ci; } Event;

int nvmlEventSetCreate(Set **out) {
    char path[4200];
    ENTER(NULL);
    snprintf(path, sizeof path, "%s.events", scenario_path());
    Set *set = calloc(1, sizeof *set);
    if (!(set->lines = fopen(path, "r"))) return free(set), UNSUPPORTED;
    fseek(set->lines, 0, SEEK_END);
    inotify_add_watch(set->changes = inotify_init1(IN_NONBLOCK), path, IN_MODIFY);
    return *out = set, 0;
}
int nvmlEventSetFree(Set *set) { return fclose(set->lines), close(set->changes), free(set), 0; }
int nvmlDeviceRegisterEvents(Gpu gpu, u64 mask, Set *set) {
    ENTER(gpu);
    struct stat now;
    fstat(fileno(set->lines), &now);
    set->gpus[set->size] = gpu, set->masks[set->size] = mask, set->since[set->size] = now.st_size;
    return set->size++, 0;
}
int nvmlEventSetWait_v2(Set *set, Event *out, unsigned milliseconds) {
    char line[4096], name[64];
    /* Whether the real wait needs the lock is not known, so tests try both. */
    if (number_or("library", "wait_takes_lock", 0)) take_lock(), release_lock();
    for (int waited = 0;; waited = 1) {
        while (clearerr(set->lines), fgets(line, sizeof line, set->lines)) {
            sscanf(line, "%63s %llu %llu", name, &out->type, &out->data);
            out->gpu = intern(name), out->gi = out->ci = ~0u;
            for (int i = 0; i < set->size; i++)
                if (set->gpus[i] == out->gpu && set->masks[i] & out->type && ftell(set->lines) > set->since[i]) return 0;
        }
        if (waited) return TIMEOUT;
        poll(&(struct pollfd){set->changes, POLLIN}, 1, milliseconds);
        if (read(set->changes, line, sizeof line) < 0) return TIMEOUT;
    }
}

int nvmlDeviceGetGpuFabricInfo(Gpu gpu, struct { char cluster[16]; unsigned status, clique; unsigned char state; } *out) {
    ENTER(gpu);
    return ANSWER(gpu, "fabric_state", &out->state);
}

#ifndef OLD_DRIVER
PROCESSES(GetComputeRunningProcesses_v3, "processes")
PROCESSES(GetGraphicsRunningProcesses_v3, "graphics_processes")
PROCESSES(GetMPSComputeRunningProcesses_v3, "mps_processes")
NUMBER(GetCurrentClocksEventReasons, u64, "throttle")
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    ENTER(gpu);
    if (out->version != 0x02000028) return 25;
    if (!number(gpu, "memory", &out->total)) return UNSUPPORTED;
    out->used = number_or(gpu, "used", 0), out->reserved = number_or(gpu, "reserved", 0);
    out->free = out->total - out->used - out->reserved;
    return 0;
}
int nvmlDeviceGetTemperatureV(Gpu gpu, struct { unsigned version, sensor; int degrees; } *out) {
    ENTER(gpu);
    return ANSWER(gpu, "temperature", &out->degrees);
}
int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ENTER(gpu);
    if (number_or(gpu, "mig", 0)) return UNSUPPORTED; /* as the header says of a GPU with instances */
    *corrected = *uncorrected = 0, *failed = number_or(gpu, "remap_failed", 0);
    return ANSWER(gpu, "remap_pending", pending);
}
typedef struct { unsigned id, scope; long long time, latency; unsigned type, code; u64 value; } Field;
/* The fields that tell what a call of its own tells, as the header has them. */
static const struct { unsigned id, type; const char *key; } ALSO_CALLS[] = {
    {3, 3, "ecc_corrected"}, {4, 3, "ecc_uncorrected"}, {83, 3, "energy_mj"}, {142, 1, "remap_corrected"},
    {143, 1, "remap_uncorrected"}, {144, 1, "remap_pending"}, {145, 1, "remap_failed"}, {185, 1, "power_mw"},
    {189, 1, "default_limit_mw"}, {190, 1, "power_limit_mw"}, {0},
};
static void answer_as_call(Gpu gpu, Field *field) {
    for (int i = 0; ALSO_CALLS[i].id; i++) {
        if (ALSO_CALLS[i].id != field->id || number_or("library", "few_fields", 0)) continue;
        field->type = ALSO_CALLS[i].type, field->code = ANSWER(gpu, ALSO_CALLS[i].key, &field->value);
        if (field->id < 142 || field->id > 145) continue;
        field->value = number_or(gpu, ALSO_CALLS[i].key, 0);
        field->code = number_or(gpu, "mig", 0) || number_or(gpu, "remap_pending", 2) == 2 ? UNSUPPORTED : 0;
    }
}
int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
    char key[32];
    ENTER(gpu);
    journal_amount("fields", count);
    for (Field *field = fields; field < fields + count; field++) {
        /* DCGM works round these two bugs: 2009232 leaves an entry as it came where ECC is off, and
         * 2032468 and 4300930 leave the type at 0. */
        if (number_or(gpu, "ecc_off", 0) && (field->id == 3 || field->id == 4)) continue;
        field->time = time(NULL) * 1000000LL;
        field->type = 1, field->code = ANSWER(gpu, numbered(key, "field", field->id), &field->value);
        answer_as_call(gpu, field);
        if (field->id == 138 || field->id == 139) field->type = 3, field->code = field->code ?: field->scope == ~0u ? 0 : INVALID;
        /* `field165` is the state of a link that is up: 1 is active, and 2 asleep. */
        unsigned up;
        if (field->id == 165 && !field->code && !(field->code = link_state(gpu, field->scope, &up))) field->value *= up;
        if (field->id == 3 || field->id == 4 || field->id == 82) field->type = 0;
        /* `code230` is the return code of the field 230, and `code165_2` that of 165 in scope 2. */
        field->code = number_or(gpu, numbered(key, "code", field->id), field->code);
        sprintf(key, "code%u_%u", field->id, field->scope);
        field->code = number_or(gpu, key, field->code);
    }
    return 0;
}
typedef struct { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state; unsigned health; } Fabric;
int nvmlDeviceGetGpuFabricInfoV(Gpu gpu, Fabric *out) {
    ENTER(gpu);
    memset(out->cluster, number_or(gpu, "cluster", 0), sizeof out->cluster);
    out->health = number_or(gpu, "fabric_health", 0);
    out->status = number_or(gpu, "fabric_status", 0), out->clique = number_or(gpu, "clique", 0);
    return out->state = number_or(gpu, "fabric_state", 0), 0;
}
NUMBER(GetModuleId, unsigned, "module")

/* `gpm5` is the value of GPM's metric 5, and `gpm5.2` that of the GPU instance 2. */
typedef struct { Gpu gpu; int instance; double at; } Sample;
typedef struct { unsigned id, code; double value; char *names[3]; } Metric;
int nvmlGpmQueryDeviceSupport(Gpu gpu, struct { unsigned version, supported; } *out) {
    ENTER(gpu);
    return out->supported = number_or(gpu, "capability_major", 0) >= 9, out->version == 1 ? 0 : 25;
}
int nvmlGpmSampleAlloc(Sample **out) { return journal("sample", "alloc"), *out = calloc(1, sizeof **out), 0; }
int nvmlGpmSampleFree(Sample *sample) { return journal("sample", "free"), free(sample), 0; }
int nvmlGpmMigSampleGet(Gpu gpu, unsigned instance, Sample *out) {
    struct timespec now;
    ENTER(gpu);
    clock_gettime(CLOCK_MONOTONIC, &now);
    return *out = (Sample){gpu, instance, now.tv_sec + now.tv_nsec / 1e9}, 0;
}
int nvmlGpmSampleGet(Gpu gpu, Sample *out) { return nvmlGpmMigSampleGet(gpu, -1, out); }
int nvmlGpmMetricsGet(struct { unsigned version, count; Sample *first, *second; Metric metrics[333]; } *request) {
    char key[32];
    Sample *last = request->second;
    if (request->version != 1) return 25;
    if (request->first->gpu != last->gpu || last->at - request->first->at <= 0.1) return INVALID;
    for (Metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        sprintf(key, last->instance < 0 ? "gpm%u" : "gpm%u.%d", metric->id, last->instance);
        metric->code = ANSWER(last->gpu, key, &metric->value);
    }
    return 0;
}
NUMBER(GetC2cModeInfoV, unsigned, "c2c")
int nvmlDeviceGetSramEccErrorStatus(Gpu gpu, struct { unsigned version; u64 counts[11]; unsigned exceeded; } *out) {
    ENTER(gpu);
    if (out->version != (sizeof *out | 1 << 24)) return 25;
    for (int i = 0; i < 11; i++) out->counts[i] = 1;
    return ANSWER(gpu, "sram_exceeded", &out->exceeded);
}
int nvmlDeviceGetUnrepairableMemoryFlag_v1(Gpu gpu, unsigned *out) {
    ENTER(gpu);
    /* The header's structure is the flag alone. pynvml's has a version before it. */
    if (number_or(gpu, "versioned_flag", 0) && *out++ != (8 | 1 << 24)) return 25;
    return ANSWER(gpu, "unrepairable", out);
}
int nvmlDeviceGetRepairStatus(Gpu gpu, struct { unsigned version, channel, tpc; } *out) {
    ENTER(gpu);
    out->tpc = number_or(gpu, "tpc_repair", 0);
    return ANSWER(gpu, "channel_repair", &out->channel);
}
int nvmlSystemGetConfComputeState(struct { unsigned environment, feature, tools; } *out) {
    ENTER(NULL);
    return *out = (typeof(*out)){2, number_or("library", "confidential", 0), 0}, 0;
}
int nvmlSystemGetConfComputeGpusReadyState(unsigned *out) { ENTER(NULL); return *out = number_or("library", "ready", 0), 0; }
int nvmlDeviceGetMigMode(Gpu gpu, unsigned *current, unsigned *pending) {
    ENTER(gpu);
    *pending = number_or(gpu, "mig", 0);
    return ANSWER(gpu, "mig", current);
}
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu gpu, unsigned slot, Gpu *out) {
    char key[32], name[64];
    ENTER(gpu);
    if (!text(gpu, numbered(key, "instance", slot), name, sizeof name)) return NOT_FOUND;
    return *out = intern(name), 0;
}
#endif
