"""`python -m common.cli COMMAND`, which is also how torchrun starts an installed copy."""

from common.cli import main

raise SystemExit(main())
