"""Until storage imports `tercet.syncing`."""

from tercet.syncing import sync as sync
from tercet.syncing import sync_directories_above as sync_directories_above
