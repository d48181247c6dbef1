/* A fake libmxsml.so, reconstructed from descriptions of MetaX's headers: not from a device.
 * With -DOLD_DRIVER it lacks the newer entry points. */
#define SCENARIO_VARIABLE "FAKE_MXSML"
#include "scenario.h"

typedef const char *Scope;
enum { NO_DEVICE = 2, UNSUPPORTED = 3, INVALID_ID = 6, TOO_SMALL = 10 };

static Scope card_with(unsigned id) {
    Scope all[MAX_DEVICES];
    reload();
    return id < devices("devices", all) ? all[id] : NULL;
}

/* A card's dies and slices are scopes of their own, named under `die0`, `sgpu3` and so on. */
static Scope part_of(Scope card, const char *kind, unsigned n) {
    char key[32], name[64];
    sprintf(key, "%s%u", kind, n);
    return text(card, key, name, sizeof name) ? intern(name) : NULL;
}

#define CARD \
    Scope card = card_with(id); \
    if (!card) return INVALID_ID; \
    do { int code = enter(card, __func__); if (code) return code; } while (0)
#define PART(kind, n) CARD; Scope part = part_of(card, kind, n); if (!part) return UNSUPPORTED
#define NUMBER(function, type, key) \
    int mxSmlGet##function(unsigned id, type *out) { CARD; return ANSWER(card, key, out); }

int mxSmlInit(void) {
    int code = enter(NULL, __func__);
    return code ?: card_with(0) ? 0 : NO_DEVICE;
}
int mxSmlInitWithFlags(unsigned flags) { return mxSmlInit(); }
const char *mxSmlGetErrorString(int code) { return code ? "Failure" : "Success"; }
unsigned mxSmlGetDeviceCount(void) {
    Scope all[MAX_DEVICES];
    return enter(NULL, __func__) ? 0 : devices("devices", all);
}
int mxSmlGetMacaVersion(char *out, unsigned *size) { return text("library", "maca", out, *size) ? 0 : 26; }

typedef struct {
    unsigned id, type; char address[32]; unsigned gpu_id, node_id;
    char uuid[96]; unsigned brand, mode; char name[32];
} Info;
int mxSmlGetDeviceInfo(unsigned id, Info *out) {
    CARD;
    *out = (Info){.id = id, .brand = 2};
    text(card, "bus_id", out->address, sizeof out->address);
    text(card, "uuid", out->uuid, sizeof out->uuid);
    text(card, "name", out->name, sizeof out->name);
    return 0;
}

typedef struct { long visible_total, visible_used, total, used, host_total, host_used; } Memory;
static int memory(Scope scope, Memory *out) {
    /* Decoys either side, so that reading the wrong pair shows. */
    *out = (Memory){262144, 1, 0, number_or(scope, "used", 0) / 1024, 999999999, 2};
    return (out->total = number_or(scope, "memory", 0) / 1024) ? 0 : UNSUPPORTED;
}
static int load(Scope scope, unsigned unit, int *out) {
    if (unit == 1) return *out = 77, 0; /* the video encoder */
    return unit == 4 ? ANSWER(scope, "load", out) : UNSUPPORTED;
}
static int hundredths(Scope scope, unsigned sensor, int *out) {
    if (sensor || ANSWER(scope, "temperature", out)) return UNSUPPORTED;
    return *out = *out * 100 + number_or(scope, "hundredths", 0), 0;
}
typedef struct { int code; char text[64]; } Reason;
static int reason(Scope scope, Reason *out) {
    return out->code = text(scope, "unavailable", out->text, sizeof out->text), 0;
}

int mxSmlGetMemoryInfo(unsigned id, Memory *out) { CARD; return memory(card, out); }
int mxSmlGetDeviceIpUsage(unsigned id, unsigned unit, int *out) { CARD; return load(card, unit, out); }
int mxSmlGetTemperatureInfo(unsigned id, unsigned sensor, int *out) { CARD; return hundredths(card, sensor, out); }
int mxSmlGetBoardSerial(unsigned id, char *out, unsigned *size) { CARD; return text(card, "serial", out, *size) ? 0 : UNSUPPORTED; }
int mxSmlGetDeviceVersion(unsigned id, unsigned unit, char *out, unsigned *size) {
    CARD;
    return (unit == 1 ? text("library", "driver", out, *size) : !unit && text(card, "vbios", out, *size)) ? 0 : UNSUPPORTED;
}
NUMBER(BoardPowerLimit, unsigned, "power_limit_mw")

int mxSmlGetBoardPowerInfo(unsigned id, unsigned *size, struct { unsigned mv, ma, mw; } *rails) {
    unsigned room = *size, total;
    CARD;
    if (ANSWER(card, "power_mw", &total)) return UNSUPPORTED;
    if ((*size = 3) > room) return TOO_SMALL;
    for (int i = 0; i < 3; i++) rails[i].mv = 12000, rails[i].ma = 1, rails[i].mw = total / 3 + (i ? 0 : total % 3);
    return 0;
}
int mxSmlGetClocks(unsigned id, unsigned unit, unsigned *size, unsigned *out) {
    CARD;
    *size = 1;
    return unit == 11 ? ANSWER(card, "clock1", out) : unit == 3 ? ANSWER(card, "clock2", out) : UNSUPPORTED;
}
/* The levels, lowest first. The header wants room for 12; the unit 1 is the compute core. */
int mxSmlGetDpmIpClockInfo(unsigned id, unsigned unit, unsigned *out, unsigned *size) {
    CARD;
    if (unit != 1) return UNSUPPORTED;
    return *size = 2, out[0] = 400, ANSWER(card, "max_clock1", out + 1);
}
typedef struct { float speed; unsigned width; } Link;
int mxSmlGetPcieInfo(unsigned id, Link *out) { CARD; out->speed = number_or(card, "speed", 32); return ANSWER(card, "width", &out->width); }
int mxSmlGetPcieMaxLinkInfo(unsigned id, Link *out) { CARD; out->speed = 32; return ANSWER(card, "max_width", &out->width); }

typedef struct { char address[32]; unsigned gpu_id; unsigned long memory; } ProcessGpu;
typedef struct { unsigned pid; char name[64]; unsigned count; ProcessGpu gpus[64]; } Process;
int mxSmlGetSingleGpuProcess(unsigned id, unsigned *size, Process *out) {
    char list[16384] = "";
    unsigned count = 0, room = *size;
    CARD;
    text(card, "processes", list, sizeof list);
    for (char *rest = list, *item; (item = strsep(&rest, ",")) && *item; count++)
        if (count < room) {
            out[count].count = 1;
            text(card, "bus_id", out[count].gpus[0].address, 32);
            sscanf(item, "%u:%lu", &out[count].pid, &out[count].gpus[0].memory);
        }
    *size = count;
    return room && count > room ? TOO_SMALL : 0;
}

#ifndef OLD_DRIVER
NUMBER(CurrentClocksThrottleReason, unsigned long long, "throttle")
NUMBER(DeviceDieCount, unsigned, "dies")
NUMBER(SgpuToggle, unsigned, "sgpu")
int mxSmlGetDeviceUnavailableReason(unsigned id, Reason *out) { CARD; return reason(card, out); }
int mxSmlGetDeviceState(unsigned id, int *out) { Reason why; CARD; reason(card, &why); return *out = !why.code, 0; }
int mxSmlGetTotalEccErrors(unsigned id, struct { unsigned sram_ce, sram_ue, dram_ce, dram_ue, retired; } *out) {
    CARD;
    out->sram_ce = out->sram_ue = 0, out->retired = 9, out->dram_ue = number_or(card, "ecc_uncorrected", 0);
    return ANSWER(card, "ecc_corrected", &out->dram_ce);
}
int mxSmlGetMetaXLinkPortState(unsigned id, unsigned *states, unsigned *size) {
    CARD;
    if (ANSWER(card, "links", size)) return UNSUPPORTED;
    for (unsigned port = 0; port < *size; port++) states[port] = number_or(card, "links_down", 0) >> port & 1 ? number_or(card, "down_state", 2) : 1;
    return 0;
}
int mxSmlGetMetaXLinkState(unsigned id, unsigned *code, char *words, unsigned *size) {
    CARD;
    snprintf(words, *size, "state");
    return ANSWER(card, "link_state", code);
}
int mxSmlGetMetaXLinkTopo(unsigned id, struct { unsigned topology, socket, die; } *out) { CARD; return ANSWER(card, "socket", &out->socket); }
int mxSmlGetDieMemoryInfo(unsigned id, unsigned die, Memory *out) { PART("die", die); return memory(part, out); }
int mxSmlGetDieIpUsage(unsigned id, unsigned die, unsigned unit, int *out) { PART("die", die); return load(part, unit, out); }
int mxSmlGetDieTemperatureInfo(unsigned id, unsigned die, unsigned sensor, int *out) { PART("die", die); return hundredths(part, sensor, out); }
int mxSmlGetDieUnavailableReason(unsigned id, unsigned die, Reason *out) { PART("die", die); return reason(part, out); }
typedef struct { unsigned parent, id, memory, queue, compute, minor, priority; char uuid[96]; } Slice;
int mxSmlGetSgpuInfo(unsigned id, unsigned n, Slice *out) {
    PART("sgpu", n);
    *out = (Slice){.parent = id, .id = n, .compute = number_or(part, "compute", 0)};
    return text(part, "uuid", out->uuid, sizeof out->uuid), 0;
}
int mxSmlGetSgpuMemory(unsigned id, unsigned n, struct { long total, used, free; } *out) {
    PART("sgpu", n);
    out->total = number_or(part, "memory", 0), out->used = number_or(part, "used", 0);
    return out->free = out->total - out->used, 0;
}
int mxSmlGetSgpuState(unsigned id, unsigned n, int *out) { PART("sgpu", n); return *out = number_or(part, "online", 1), 0; }
int mxSmlGetSgpuUsage(unsigned id, unsigned n, int *out) { PART("sgpu", n); return *out = 100 * number_or(part, "load", 0), 0; }
#endif

/* The extension API counts dies and slices. Its init succeeds whatever the state of the driver. */
static unsigned units(Scope *out) {
    Scope cards[MAX_DEVICES], part;
    unsigned count = 0, total = devices("devices", cards);
    for (Scope *card = cards; card < cards + total; card++) {
        unsigned sliced = number_or(*card, "sgpu", 0), dies = number_or(*card, "dies", 1);
        for (unsigned n = 0; sliced && n < 16; n++) if ((part = part_of(*card, "sgpu", n))) out[count++] = part;
        for (unsigned n = sliced; n < dies; n++) out[count++] = dies > 1 ? part_of(*card, "die", n) : *card;
    }
    return count;
}
static Scope owner(Scope unit) {
    char name[64];
    return text(unit, "card", name, sizeof name) ? intern(name) : unit;
}
#define UNIT do { if (enter(owner(unit), __func__)) return 999; } while (0)

int mxSmlExInit(void) { return enter(NULL, __func__), journal("init", ""), 0; }
int mxSmlExShutdown(void) { return journal("shutdown", ""), 0; }
int mxSmlExSystemGetDriverVersion(char *out, unsigned size) { return text("library", "driver", out, size) ? 0 : 999; }
int mxSmlExDeviceGetCount(unsigned *out) {
    Scope all[MAX_DEVICES];
    return *out = enter(NULL, __func__) ? 0 : number_or("library", "claimed_count", units(all)), 0;
}
int mxSmlExGetDeviceHandleByIndex(unsigned index, Scope *out) {
    Scope all[MAX_DEVICES];
    reload();
    if (index >= units(all)) return 2;
    Scope unit = *out = all[index];
    UNIT;
    return 0;
}
int mxSmlExDeviceGetName(Scope unit, char *out, unsigned size) { UNIT; return text(owner(unit), "name", out, size) ? 0 : 3; }
int mxSmlExDeviceGetUUID(Scope unit, char *out, unsigned size) { UNIT; return text(unit, "uuid", out, size) ? 0 : 3; }
int mxSmlExDeviceGetPciInfo(Scope unit, PciInfo *out) {
    UNIT;
    memset(out, 0, sizeof *out);
    return text(owner(unit), "bus_id", out->bus_id, sizeof out->bus_id) ? 0 : 3;
}
