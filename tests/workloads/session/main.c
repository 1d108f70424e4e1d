/*
 * Checks of /dev/vpmu, for root. Each says nothing, and exits with 0, if all is well.
 *
 *   session CHECK
 *   session CHECK MODULE               for those that unload the module
 *   session hold COUNT COMMAND...      runs the command while so many counters are allocated
 *   session trace FILE COMMAND...      writes the command's trace records to the file
 */
#include "session.h"

#define NAMED(check) { #check, check }

static const struct {
	const char *name;
	void (*run)(void);
} checks[] = {
	NAMED(counts_itself), NAMED(counts_a_migrating_thread), NAMED(counts_a_cpu),
	NAMED(sends_overflows), NAMED(survives_exec_but_not_setuid), NAMED(keeps_to_the_supply),
	NAMED(refuses_bad_arguments), NAMED(refuses_to_spy), NAMED(survives_a_race),
	NAMED(keeps_a_trace_in_bounds), NAMED(overflows_precisely),
};

static const struct {
	const char *name;
	void (*run)(const char *module);
} reloads[] = { NAMED(survives_reloads), NAMED(stays_for_a_sibling), NAMED(clears_what_was_left) };

int main(int argc, char **argv)
{
	if (argc > 3 && !strcmp(argv[1], "hold")) {
		CHECK(!allocate(open_session(), atoi(argv[2])));
		CHECK(!execvp(argv[3], &argv[3]));
	}
	if (argc > 3 && !strcmp(argv[1], "trace")) {
		trace_command(argv[2], &argv[3]);
		return 0;
	}
	for (size_t i = 0; argc == 3 && i < sizeof(reloads) / sizeof(*reloads); i++) {
		if (!strcmp(argv[1], reloads[i].name)) {
			reloads[i].run(argv[2]);
			return 0;
		}
	}
	for (size_t i = 0; argc == 2 && i < sizeof(checks) / sizeof(*checks); i++) {
		if (!strcmp(argv[1], checks[i].name)) {
			checks[i].run();
			return 0;
		}
	}
	errx(2, "no such check");
}
