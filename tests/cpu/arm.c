// Runs one expert through a path's entry points: the record and then x on standard input, the rows on standard output.
// The test defines the argument structs, the sizes and the entry points' names before this text.
#include <stdio.h>

void PREPARE(const ExpertArgs*), GATE_UP(const ExpertArgs*), DOWN(const ExpertArgs*);

static _Alignas(64) u8 record[RECORD_BYTES], slots[TOKENS + ROUTE_PADDING][SLOT_BYTES];
static float x[TOKENS][HIDDEN], rows[TOKENS][HIDDEN];
static Route routes[TOKENS];

// The first token goes alone, since that has code of its own.
static void run(void (*entry)(const ExpertArgs*), u64 pieces) {
  for (u64 piece = 0; piece < pieces; piece++) {
    entry(&(ExpertArgs){record, piece, record, routes, 1});
    entry(&(ExpertArgs){record, piece, record, routes + 1, TOKENS - 1});
  }
}

int main(void) {
  if (!fread(record, sizeof record, 1, stdin) || !fread(x, sizeof x, 1, stdin)) return 1;
  for (int token = 0; token < TOKENS; token++) {
    int first = token > 0, count = first ? TOKENS - 1 : 1, spread = INTERLEAVED ? count : 1;
    u8* up = INTERLEAVED ? slots[first] + INTERLEAVED * (token - first) : slots[token];
    routes[token] = (Route){x[token], up + spread * GATE_INPUT, up, up + spread * DOWN_INPUT, rows[token], 1.0f};
    PREPARE(&(ExpertArgs){record, 0, record, routes + token, count});
  }
  run(GATE_UP, UP_PIECES);
  run(DOWN, DOWN_PIECES);
  return !fwrite(rows, sizeof rows, 1, stdout);
}
