PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1718382706;
PRAGMA user_version = 1;
CREATE TABLE store (
    max_days REAL NOT NULL, max_bytes REAL NOT NULL, image_bytes INTEGER NOT NULL,
    age_s REAL NOT NULL, wall_s REAL);
INSERT INTO store VALUES (90, 1e10, 5, 60, 1780315260);
CREATE TABLE cameras (camera TEXT PRIMARY KEY, cycles REAL NOT NULL, seen_s REAL NOT NULL);
CREATE TABLE zones (camera TEXT, zone TEXT, PRIMARY KEY (camera, zone));
CREATE TABLE events (
    id TEXT NOT NULL UNIQUE, camera TEXT NOT NULL, zone TEXT NOT NULL, type TEXT NOT NULL,
    start_s REAL NOT NULL, end_s REAL, reason TEXT, strength REAL NOT NULL, cycles REAL,
    period_s REAL, label TEXT, score REAL, image TEXT, image_bytes INTEGER NOT NULL DEFAULT 0,
    stored_at_s REAL NOT NULL);
CREATE INDEX events_by_time ON events (start_s, id, end_s, camera, zone, type, strength);
CREATE INDEX events_by_age ON events (stored_at_s);
CREATE INDEX open_events ON events (camera) WHERE end_s IS NULL;
CREATE TABLE spans (
    camera TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL NOT NULL, cycles REAL NOT NULL,
    levels BLOB NOT NULL, stored_at_s REAL NOT NULL, UNIQUE (camera, start_s));
CREATE INDEX spans_by_age ON spans (stored_at_s);
CREATE TABLE unfiled (id TEXT PRIMARY KEY, jpeg BLOB NOT NULL);
CREATE TABLE trash (image TEXT NOT NULL, image_bytes INTEGER NOT NULL);
INSERT INTO cameras VALUES ('press', 1025, 1780315260);
INSERT INTO zones VALUES ('press', 'ram');
INSERT INTO events VALUES (
    'aa', 'press', 'ram', 'rhythm', 1780315200, 1780315250, 'stopped', 0.5, 25, 2, 'stamping', 0.75,
    'images/press/2026-06-01/120000Z_aa.jpg', 5, 52);
INSERT INTO events VALUES (
    'bb', 'press', 'ram', 'activity', 1780315252, 1780315255, 'stopped', 0.1, NULL, NULL, NULL,
    NULL, 'images/press/2026-06-01/120052Z_bb.jpg', 0, 57);
INSERT INTO unfiled VALUES ('bb', CAST('unfiled' AS BLOB));
INSERT INTO spans VALUES ('press', 1780315200, 1780315260, 25, x'0080', 0);
