-- The hot path. Each query reads only as many rows as it returns.
--
-- In all of these files "or fail" spares a statement a journal of its own: a failure rolls
-- back the whole change anyway.

-- name: insert
-- Only the columns that a message uses are named, which keeps a plain one cheap.
insert or fail into {schema}.ferryq_messages (<columns>)
select <values> from {schema}.ferryq_meta where revision = coalesce(?, revision)

-- name: insert_many
insert or fail into {schema}.ferryq_messages (<columns>) values <values>

-- name: next_level
select priority, tenant <> '' from {schema}.ferryq_messages indexed by ferryq_ready
where state = {ready} and queue = :queue and priority < :below
order by priority desc, tenant desc limit 1

-- name: next_level_by_kind
-- SQLite leaves each kind's part of the index as soon as it cannot improve on what it has.
select priority, tenant <> '' from {schema}.ferryq_messages indexed by ferryq_ready_by_kind
where state = {ready} and queue = :queue and kind in (select value from json_each(:kinds))
    and priority < :below
order by priority desc, tenant desc limit 1

-- name: heads
select seq, ready_at from {schema}.ferryq_messages indexed by ferryq_ready
where state = {ready} and queue = :queue and priority = :priority
    and (:kinds is null or coalesce(kind, '') in (select value from json_each(:kinds)))
order by tenant, seq limit :depth

-- name: heads_by_kind
select seq, ready_at from {schema}.ferryq_messages indexed by ferryq_ready_by_kind
where state = {ready} and queue = :queue and kind in (select value from json_each(:kinds))
    and priority = :priority
order by tenant, seq limit :depth

-- name: is_current
select 1 from {schema}.ferryq_meta, {schema}.ferryq_workers
where revision = :revision and id = :worker

-- name: take
select {columns} from {schema}.ferryq_messages indexed by ferryq_ready
where state = {ready} and queue = :queue and priority = :priority and tenant = :tenant
    and seq > :after
    and (:kinds is null or coalesce(kind, '') in (select value from json_each(:kinds)))
order by seq limit :limit

-- name: take_by_kind
-- The keys are sorted first, so that no body is read only to be left.
select {columns} from {schema}.ferryq_messages where seq in (
    select seq from {schema}.ferryq_messages indexed by ferryq_ready_by_kind
    where state = {ready} and queue = :queue and kind in (select value from json_each(:kinds))
        and priority = :priority and tenant = :tenant and seq > :after
    order by seq limit :limit
) order by seq

-- name: take_plain
-- The driver charges by the column, and most of a plain message's are empty. The body is null for
-- a message that is not plain.
select seq, sent_at, ready_at, case
    when attempts = 0 and suspicion = 0 and length(body) <= :small
        and coalesce(expires_at, parts, kind, id, order_key, extras) is null
    then body
end
from {schema}.ferryq_messages indexed by ferryq_ready
where state = {ready} and queue = :queue and priority = :priority and tenant = :tenant
    and seq > :after
order by seq limit :limit

-- name: mark_claimed
update or fail {schema}.ferryq_messages set state = {running}, claim = :claim
where seq in (select value from json_each(:seqs))

-- name: acknowledge
-- The plus keeps the planner on the primary key.
delete from {schema}.ferryq_messages
where seq in (select value from json_each(:seqs))
    and +claim in (select value from json_each(:claims))

-- name: tenants
-- Each step is one probe of the index, however many messages a tenant has.
with recursive tenants (name, place) as (
    select (
        select tenant from {schema}.ferryq_messages indexed by ferryq_ready
        where state = {ready} and queue = :queue and priority = :priority
            and tenant >= :first
        order by tenant limit 1
    ), 1
    union all
    select (
        select tenant from {schema}.ferryq_messages indexed by ferryq_ready
        where state = {ready} and queue = :queue and priority = :priority
            and tenant > name
        order by tenant limit 1
    ), place + 1
    from tenants where name is not null and place < :most
)
select name from tenants where name is not null order by place

-- name: tenants_by_kind
with recursive tenants (name, place) as (
    select (
        select min((
            select tenant from {schema}.ferryq_messages indexed by ferryq_ready_by_kind
            where state = {ready} and queue = :queue and kind = kinds.value
                and priority = :priority and tenant >= :first
            order by tenant limit 1
        )) from json_each(:kinds) as kinds
    ), 1
    union all
    select (
        select min((
            select tenant from {schema}.ferryq_messages indexed by ferryq_ready_by_kind
            where state = {ready} and queue = :queue and kind = kinds.value
                and priority = :priority and tenant > name
            order by tenant limit 1
        )) from json_each(:kinds) as kinds
    ), place + 1
    from tenants where name is not null and place < :most
)
select name from tenants where name is not null order by place

-- name: oldest_of_tenants
with recursive tenants (name, place) as (
    select (
        select tenant from {schema}.ferryq_messages indexed by ferryq_ready
        where state = {ready} and queue = :queue and priority = :priority
        order by tenant limit 1
    ), 1
    union all
    select (
        select tenant from {schema}.ferryq_messages indexed by ferryq_ready
        where state = {ready} and queue = :queue and priority = :priority
            and tenant > name
        order by tenant limit 1
    ), place + 1
    from tenants where name is not null and place < :most
)
select min((
    select ready_at from {schema}.ferryq_messages indexed by ferryq_ready
    where state = {ready} and queue = :queue and priority = :priority and tenant >= name
    order by tenant, seq limit 1
)) from tenants
