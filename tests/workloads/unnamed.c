/* Makes three unnamed files in the current folder, and says what each then is. One gets a name. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
#include <sys/stat.h>

static int make(int flags)
{
	int fd = open(".", O_TMPFILE | O_RDWR | flags, 0600);

	if (fd < 0 || write(fd, "before ", 7) != 7)
		err(1, "make");
	return fd;
}

int main(void)
{
	int files[] = { make(O_EXCL), make(0), make(0) };
	struct stat named, private;
	char path[64];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", files[2]);
	if (linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW) ||
	    write(files[2], "after", 5) != 5 || stat("named", &named) || fstat(files[0], &private))
		err(1, "link");
	printf("%lu %lu\n", private.st_nlink, named.st_nlink);
	return 0;
}
