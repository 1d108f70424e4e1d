#!/bin/sh
# Succeeds if this machine has hardware KVM, whether or not the caller may use it.
# A /dev/kvm without vmx or svm is a software back end that cannot boot Linux.
test -e /dev/kvm && grep -qwE 'vmx|svm' /proc/cpuinfo
