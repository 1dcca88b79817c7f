"""Rank 3 waits for a lock before init_process_group.

kind: rendezvous
culprits: 3
at: cache_lock.acquire()
"""

import os
import threading

from common import finish, start

cache_lock = threading.Lock()
cache_lock.acquire()
if os.environ["RANK"] == "3":
    cache_lock.acquire()

start()
finish()
