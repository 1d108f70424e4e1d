/* An init that copies a line from the console to a file in share0, and powers off. */
#include <stdio.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>

int main(void)
{
	char line[256];
	FILE *copy;

	if (!fgets(line, sizeof(line), stdin) || mkdir("/share", 0755) ||
	    mount("share0", "/share", "virtiofs", 0, NULL) || !(copy = fopen("/share/line", "w"))) {
		perror("echo-init");
		return 1;
	}
	fputs(line, copy);
	fclose(copy);
	return reboot(RB_POWER_OFF);
}
