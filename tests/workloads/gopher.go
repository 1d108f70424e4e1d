// Spends its time in a function that has no frame.
package main

var total uint64

//go:noinline
func stir(value uint64) uint64 {
	for left := uint64(100000); left > 0; left-- {
		value = value*value ^ left
	}
	return value
}

//go:noinline
func serve() {
	total += stir(total)
}

func main() {
	for {
		serve()
	}
}
