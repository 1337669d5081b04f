/* A written kernel may keep nothing in globals: plans and Python threads share its library. */
SECTIONS { /DISCARD/ : { *(.data .data.rel .data.rel.local .bss .tdata .tbss COMMON) } } INSERT BEFORE .data;
