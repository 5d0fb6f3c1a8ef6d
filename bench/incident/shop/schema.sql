-- Each statement waits for as long as the load planned for its trace, so the durations in the log are real ones.
CREATE TABLE plan (trace text PRIMARY KEY, seconds float);
CREATE FUNCTION pause() RETURNS boolean LANGUAGE sql AS $$
    SELECT pg_sleep(seconds) FROM plan WHERE trace = (SELECT substring(current_query() FROM '00-([0-9a-f]{32})-'));
    SELECT true
$$;
CREATE TABLE products AS
    SELECT id, 'product ' || id AS name, id % 12 AS category, 100 + id * 37 % 9000 AS cents FROM generate_series(1, 900) id;
CREATE TABLE users AS SELECT id, 'user ' || id AS name FROM generate_series(1, 900) id;
CREATE TABLE reviews AS SELECT id AS product_id, 1 + id % 5 AS stars FROM generate_series(1, 900) id;
CREATE TABLE cart_items AS SELECT id AS user_id, id AS product_id FROM generate_series(1, 900) id;
CREATE TABLE orders AS SELECT id, id AS user_id, 'paid' AS state FROM generate_series(1, 900) id;
CREATE ROLE shop LOGIN;
GRANT ALL ON ALL TABLES IN SCHEMA public TO shop;
SELECT format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name), format('CREATE POLICY slow ON %I USING ((SELECT pause()))', name)
    FROM unnest(ARRAY['products', 'users', 'reviews', 'cart_items', 'orders']) name \gexec
ALTER ROLE shop SET log_min_duration_statement = 0;
\copy plan FROM plan.tsv
