import sys

from stoker.daemon.main import main

sys.exit(main())
