/* Something for a debugger to record and go back through. */
#define FRAME __attribute__((noinline, noclone))

static volatile int state;

FRAME void inner(void)
{
	state++;
}

FRAME void outer(void)
{
	inner();
	state++;
}

FRAME void finish(void)
{
	state++;
}

int main(void)
{
	outer();
	finish();
	return state != 3;
}
