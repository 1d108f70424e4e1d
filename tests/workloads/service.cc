// A service with two bugs: a lookup that scans a whole table, and a flush that sleeps with a lock held.
//
//   service ROUNDS [PERCENT]
//
// PERCENT makes the checksum that much slower. At its end it prints how long the flusher slept and
// how long the workers waited for the lock, in microseconds.

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

using namespace std::chrono;

static std::atomic<long> slept, waited;

static long since(steady_clock::time_point start)
{
	return duration_cast<microseconds>(steady_clock::now() - start).count();
}

struct Index {
	long keys[60000];

	__attribute__((always_inline)) long find(long key) const
	{
		long at = 0;

		while (keys[at] != key) at++; // HOT
		return at;
	}
};

struct Journal {
	std::mutex lock;
	long entries = 0;

	__attribute__((noinline)) void append()
	{
		auto start = steady_clock::now();
		std::lock_guard<std::mutex> held(lock);

		waited += since(start);
		entries++;
	}

	__attribute__((noinline)) void flush()
	{
		std::lock_guard<std::mutex> held(lock);
		auto start = steady_clock::now();

		std::this_thread::sleep_for(milliseconds(300));
		slept += since(start);
	}
};

static Index table;
static Journal journal;

__attribute__((noipa)) long checksum(long value, long length)
{
	while (length--)
		value = value * 31 + 7;
	return value;
}

__attribute__((noipa)) long handle(long request, long length)
{
	long sum = checksum(table.find(59999 - request % 100), length);

	journal.append();
	return sum;
}

int main(int argc, char **argv)
{
	long rounds = atol(argv[1]), length = 150 * (100 + (argc > 2 ? atol(argv[2]) : 0));
	std::atomic<int> working(2);
	std::vector<std::thread> workers;

	for (long key = 0; key < 60000; key++)
		table.keys[key] = key;
	for (int count = working; count; count--)
		workers.emplace_back([&] {
			pthread_setname_np(pthread_self(), "worker");
			for (long request = 0; request < rounds; request++)
				handle(request, length);
			working--;
		});
	std::thread flusher([&] {
		pthread_setname_np(pthread_self(), "flusher");
		while (working) {
			journal.flush();
			std::this_thread::sleep_for(milliseconds(400));
		}
	});
	flusher.join();
	for (auto &worker : workers)
		worker.join();
	printf("%ld %ld\n", slept.load(), waited.load());
}
