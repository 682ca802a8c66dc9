// Every HIP function that ftgen calls takes at most eleven integers or pointers, so one prototype catches them all.
typedef unsigned long Word;
typedef int (*Dispatch)(void* mock, const char* name, const Word* arguments);
static void* mock;
static Dispatch dispatch;

extern "C" void attach(void* to, Dispatch through) { mock = to, dispatch = through; }

#define MOCK(name) \
    extern "C" int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k) { \
        const Word arguments[] = {a, b, c, d, e, f, g, h, i, j, k}; \
        return dispatch(mock, #name, arguments); \
    }
