import sys

from surestep.cli import main

sys.exit(main())
