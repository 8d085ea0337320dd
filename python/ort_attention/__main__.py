import sys

from ort_attention.cli import main

sys.exit(main())
