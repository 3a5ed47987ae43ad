import sys

from stoker.controller.main import main

sys.exit(main())
