import sys

from quantir.cli.main import main

sys.exit(main())
