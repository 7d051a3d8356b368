"""Lets a process run for only a tenth of the time, until standard input is closed."""

import os
import select
import signal
import sys
import time

pid = int(sys.argv[1])
while not select.select([sys.stdin], [], [], 0.05)[0]:
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.45)
    os.kill(pid, signal.SIGCONT)
